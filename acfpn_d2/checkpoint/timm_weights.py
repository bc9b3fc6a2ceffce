"""Where a training starts. For one of timm's networks, timm finds and converts the weights."""

from typing import Any

from ..config import Draft, Origin
from ..errors import InputError
from ..modeling.timm_network import create_network, import_timm, uses_timm
from .reading import first_line, read_weights
from .weights import Weights

NETWORK = "MODEL.TIMM.NAME"
PRETRAINED = "timm://"  # that network's own weights
_ON_HUB = "hf://timm/"
_PREFIX = "backbone.bottom_up."


def is_timms(source: str) -> bool:
    return source.startswith((_ON_HUB, "timm:"))


def require_own_keys(draft: Draft) -> None:
    """Refuse the settings of the network that the model doesn't have."""
    backbone, is_timm = "MODEL.BACKBONE.NAME", uses_timm(draft.cfg)
    name = draft.values()[backbone]
    if not (is_timm or name.startswith("build_resnet_")):
        return
    others, way = ("MODEL.RESNETS.", "small") if is_timm else (NETWORK, "timm")
    for key in draft.values():
        is_later = draft.origin(key) > max(draft.origin(backbone), Origin.CHECKPOINT)
        if key.startswith(others) and is_later:
            raise InputError(
                f"{key} would have no effect, as {backbone} is {name}. Leave it out, or use a "
                f"config such as finetune/mask_rcnn_{way}."
            )


def starting_weights(draft: Draft) -> Weights:
    """``MODEL.WEIGHTS``, which for timm's network may also be a file of that network alone."""
    cfg, source = draft.cfg, draft.cfg.MODEL.WEIGHTS
    if uses_timm(cfg) and source.startswith(_ON_HUB):
        name = source.removeprefix(_ON_HUB).partition("/")[0]
        draft.suggest({NETWORK: name}, "The weights need", up_to=Origin.SHIPPED)
    if source.startswith("timm:") and not (source == PRETRAINED and uses_timm(cfg)):
        raise InputError(
            f"MODEL.WEIGHTS is {source}. For timm's weights it must be just {PRETRAINED}, with the "
            "name in MODEL.TIMM.NAME and a config such as finetune/mask_rcnn_timm."
        )
    if source == PRETRAINED:
        return _through_timm(cfg.MODEL.TIMM.NAME, source + cfg.MODEL.TIMM.NAME, {})
    weights = read_weights(source, convert=not uses_timm(cfg))
    if not uses_timm(cfg) or any(key.startswith(_PREFIX) for key in weights.state):
        return weights
    return _through_timm(cfg.MODEL.TIMM.NAME, source, {"state_dict": weights.state})


def _through_timm(name: str, source: str, overlay: dict[str, Any]) -> Weights:
    try:
        network = create_network(name, pretrained=True, pretrained_cfg_overlay=overlay)
        if overlay:  # only the whole classifier refuses a file with tensors too few or too many
            import_timm().create_model(name, pretrained=True, pretrained_cfg_overlay=overlay)
    except InputError:
        raise
    except Exception as error:  # the hub's client and timm's converters each fail in their own way
        raise InputError(
            f"{source} can't be loaded into timm's {name}: {first_line(error)}.\nCheck "
            "MODEL.TIMM.NAME and the connection, or fetch that network's model.safetensors "
            "elsewhere and give its path as MODEL.WEIGHTS."
        ) from None
    card = network.pretrained_cfg
    settings = {
        "INPUT.FORMAT": "RGB",
        "MODEL.PIXEL_MEAN": [round(255.0 * channel, 3) for channel in card["mean"]],
        "MODEL.PIXEL_STD": [round(255.0 * channel, 3) for channel in card["std"]],
    }
    state = {f"{_PREFIX}network.{key}": tensor for key, tensor in network.state_dict().items()}
    return Weights(source, state, settings)
