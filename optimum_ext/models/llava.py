"""The LLaVA family joins a tower to a decoder and has no layers of its own to patch. This is what it reads."""

from torch import nn

from .. import compat
from ..compat import Module


def selected_depths(body: Module) -> list[int]:
    """After how many vision layers the features are read."""
    chosen, depth = body.config.vision_feature_layer, body.config.vision_config.num_hidden_layers
    return [range(depth + 1)[layer] for layer in ([chosen] if isinstance(chosen, int) else chosen)]


def unread_modules(model: Module) -> set[nn.Module]:
    """The parts of the vision tower that come after the last layer read."""
    body: Module = getattr(model, "model", model)
    tower = compat.tower_body(getattr(body, "vision_tower", None))
    if not hasattr(tower, "encoder") or not hasattr(body.config, "vision_feature_layer"):
        return set()
    unread = [*tower.encoder.layers[max(selected_depths(body)) :], *([tower.head] if hasattr(tower, "head") else [])]
    return {module for part in unread for module in part.modules()}
