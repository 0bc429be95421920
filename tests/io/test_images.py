"""Finding and fetching images."""

import base64
import http.server
import threading
import time

import pillow_heif
import pytest
from PIL import Image

from optimum_ext import OptimumExtError
from optimum_ext.io import downloads, images
from optimum_ext.io.image_folders import images_in
from optimum_ext.io.images import SAMPLE_IMAGE, load_image


def test_every_image_of_a_folder_is_taken_once_or_named(tmp_path):
    folder, elsewhere, red = tmp_path / "photos", tmp_path / "elsewhere", Image.new("RGB", (64, 64), "red")
    for path in (folder / "real", elsewhere):
        path.mkdir(parents=True)
    for name in ("a.tga", "real/b.pcx", "../elsewhere/c.png"):
        red.save(folder / name)
    red.save(folder / "no suffix", "JPEG")
    pillow_heif.from_pillow(red).save(folder / "d.HEIC")
    (folder / "e.svg").write_text("<svg/>")
    (folder / "a.txt").write_text("a caption")
    for link, target in (("linked", elsewhere), ("alias", folder / "real"), ("real/loop", folder), ("up", tmp_path)):
        (folder / link).symlink_to(target)
    with pytest.warns(UserWarning, match=r"left out: e\.svg\.$"):
        found = images_in(folder)
    assert [str(path.relative_to(folder)) for path in found] == [
        "a.tga",
        "d.HEIC",
        "linked/c.png",
        "no suffix",
        "real/b.pcx",
    ]
    assert all(load_image(path).getpixel((9, 9))[0] > 240 for path in found)


@pytest.fixture
def server():
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            statuses = {"/busy": [429, 503, 200], "/gone": [404]}.get(self.path, [200])
            self.send_response(statuses[asked.count(self.path) - 1])
            self.end_headers()
            for _ in range(30 * (self.path == "/drip")):
                self.wfile.write(b"x")
                time.sleep(0.05)
            self.wfile.write(SAMPLE_IMAGE.read_bytes())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}", asked
        running.shutdown()


def test_a_busy_server_is_asked_again_and_a_slow_one_is_left(server, monkeypatch):
    address, asked = server
    assert load_image(f"{address}/busy").size == load_image(SAMPLE_IMAGE).size
    with pytest.raises(OptimumExtError, match="404"):
        load_image(f"{address}/gone")
    assert asked == ["/busy"] * 3 + ["/gone"]
    monkeypatch.setattr(downloads, "DEADLINE_SECONDS", 0.3)
    with pytest.raises(OptimumExtError, match="took more than 0.3 seconds"):
        load_image(f"{address}/drip")


def test_data_urls():
    url = f"data:image/jpeg;base64,{base64.b64encode(SAMPLE_IMAGE.read_bytes()).decode()}"
    assert load_image(url).tobytes() == load_image(SAMPLE_IMAGE).tobytes()
    with pytest.raises(OptimumExtError) as refusal:
        load_image(url[:2001])
    assert len(str(refusal.value)) < 300


def test_damaged_exif_does_not_cost_the_pixels(tmp_path):
    turned = b"Exif\0\0MM\0*\0\0\0\x08\0\x02\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\x01\x1a\0\x02\0\0\0\x03ab\0\0\0\0\0\0"
    for name, exif, size in (("a.png", b"Exif\0\0MM\0*\0", (4, 2)), ("a.jpg", turned, (2, 4))):
        Image.new("RGB", (4, 2)).save(tmp_path / name, exif=exif)
        assert images.load_image(tmp_path / name).size == size
