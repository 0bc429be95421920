"""What a mask's transparency means, and any other image's."""

import pytest
from editing import photograph, plain_mask, strokes

from optimum_ext.errors import OptimumExtError
from optimum_ext.io.images import to_rgb
from optimum_ext.io.masks import load_mask

SIZE = (24, 12)
CLEAR = (255, 255, 255, 0)


def loaded(image, folder):
    image.save(folder / "mask.png")
    return load_mask(str(folder / "mask.png"))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_only_white_strokes_are_repainted(mode, tmp_path):
    assert loaded(strokes(SIZE, rest=CLEAR).convert(mode), tmp_path) == plain_mask(SIZE)


def test_a_hole_in_black_is_repainted(tmp_path):
    with pytest.warns(UserWarning, match="transparent part is repainted"):
        assert loaded(strokes(SIZE, CLEAR, rest="black"), tmp_path) == plain_mask(SIZE)


def test_a_mask_that_is_unclear_or_marks_nothing_is_named(tmp_path):
    erased = photograph(*SIZE).convert("RGBA")
    erased.paste(CLEAR, (0, 0, 4, 4))
    for layer in (erased, strokes(SIZE, "red")):
        with pytest.raises(OptimumExtError, match="colours beside transparency"):
            loaded(layer, tmp_path)
    with pytest.warns(UserWarning, match="nothing is repainted"):
        loaded(strokes(SIZE, CLEAR), tmp_path)


def test_a_white_drawing_on_a_clear_layer_does_not_vanish():
    assert to_rgb(strokes(SIZE)) == plain_mask(SIZE)
    assert to_rgb(strokes(SIZE, "black")) == strokes(SIZE, "black", rest="white").convert("RGB")
