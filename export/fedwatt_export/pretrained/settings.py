"""Sets Hugging Face models up for training, as a user's training script would.

These functions change the model's attributes, so they are called only while private copies of those are swapped in.
"""

import copy
import sys
from functools import partial, update_wrapper
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from fedwatt_export.errors import warn
from fedwatt_export.inspection.model_state import frozen_parts
from fedwatt_export.pretrained.models import base_model, is_pretrained, outermost_pretrained, padding_id


def set_up_pretrained(model: nn.Module) -> None:
    """Set up every Hugging Face model within `model`."""
    if found := outermost_pretrained(model):
        _use_private_configs(model)
        _start_training(model)
        for each in found:
            _allow_padding(each)
            _skip_ctc_label_check(each)


def name_problem_type(model: nn.Module, target: Tensor) -> None:
    """Tell a Hugging Face model that has one class for each row so, unless its configuration says otherwise.

    Left to guess, some models look at the labels' values in Python, which cannot be traced.
    """
    config = getattr(base_model(model), "config", None)
    is_one_class = target.ndim == 1 and not target.is_floating_point()
    if config is not None and is_one_class and config.problem_type is None and config.num_labels > 1:
        config.problem_type = "single_label_classification"


def _use_private_configs(model: nn.Module) -> None:
    """Give the layers copies of their configurations, in float32 and without the cache that speeds up generation.

    A model writes to its configuration as it runs, for example to note its `problem_type`.
    """
    config_class = sys.modules["transformers.configuration_utils"].PreTrainedConfig
    copies: dict[int, Any] = {}  # layers that shared a configuration share its copy
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, config_class):
                vars(module)[name] = config = copy.deepcopy(value, copies)
                config.dtype = torch.float32
                if hasattr(config, "use_cache"):
                    config.use_cache = False


def _start_training(model: nn.Module) -> None:
    """Call `train()` on a model that is in the mode in which `from_pretrained` or `get_peft_model` left it.

    The first leaves the whole model in evaluation mode, and the second puts it into a wrapper in training mode. A model
    that is in training mode otherwise is left as it is, since the user may have chosen the mode of each part. So is a
    user's own model in evaluation mode, which `ModelState` treats like any other.
    """
    base = base_model(model)
    if base is None:
        for name, child in model.named_children() if model.training else ():
            if child.training:
                _start_training(child)
            elif not _is_frozen(child) and outermost_pretrained(child):
                warn(f"{name} is in evaluation mode, so it trains without dropout; if that is not meant, call train()")
    elif not model.training or (not base.training and _wrappers_train(model, base)):
        kept = _fixed_layers(base)
        model.train()
        for layer in kept:
            layer.eval()


def _fixed_layers(base: nn.Module) -> list[nn.Module]:
    """Return the layers that stay in evaluation mode, so that freezing them fixes what they compute.

    Those are a backbone with nothing to train, and each frozen BatchNorm. In training mode that would replace its
    pretrained statistics with those of a device's small batches, and devices would upload them.
    """
    # In prompt tuning the whole of the base is frozen, but it is no backbone, as it has the head too.
    frozen = [layer for part in frozen_parts(base).values() for layer in part.modules() if not layer.training]
    backbones = [] if _is_frozen(base) else list(filter(is_pretrained, frozen))
    return backbones + [layer for layer in frozen if getattr(layer, "track_running_stats", False)]


def _is_frozen(module: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


def _wrappers_train(model: nn.Module, base: nn.Module) -> bool:
    """Return whether the layers that peft has put around `base` are all in training mode."""
    return all(each.training for each in takewhile(lambda each: each is not base, model.modules()))


def _allow_padding(model: Any) -> None:
    """Give a padding token to a text model that has none, unless it predicts tokens and so needs none.

    GPT-2 and Llama classify a text by its last token that is not padding, and refuse batches if they cannot tell.
    """
    config = model.config.get_text_config()
    is_text = model.main_input_name == "input_ids" and hasattr(config, "vocab_size")
    if is_text and getattr(config, "pad_token_id", None) is None and model.get_output_embeddings() is None:
        config.pad_token_id = padding_id(config)
        # A hook would not do, as peft calls `forward` directly.
        model.forward = update_wrapper(partial(_forward_padded, model.forward, config.pad_token_id), model.forward)


def _forward_padded(forward: Any, token: int, input_ids: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Call `forward` with `token` wherever the attention mask is 0, since the data may be padded with any other."""
    mask = kwargs.get("attention_mask")
    if input_ids is not None and mask is not None and mask.shape == input_ids.shape:
        input_ids = input_ids.masked_fill(mask == 0, token)
    return forward(input_ids, *args, **kwargs)


def _skip_ctc_label_check(model: Any) -> None:
    """Keep a CTC head from comparing `labels.max()` with its vocabulary in Python, which cannot be traced.

    The graph checks the labels of a CTC loss itself.
    """
    if hasattr(model.config, "ctc_loss_reduction") and hasattr(model, "lm_head"):
        model.forward = update_wrapper(partial(_forward_unchecked, model.forward), model.forward)


def _forward_unchecked(forward: Any, *args: Any, labels: Any = None, **kwargs: Any) -> Any:
    if labels is None:
        return forward(*args, **kwargs)
    labels = labels.clone()
    labels.max = lambda: 0
    return forward(*args, labels=labels, **kwargs)
