"""Finds out what a model of transformers needs, by running it on a few tiny rows."""

import contextlib
import importlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from seqio_vocabs.core.errors import DataError
from seqio_vocabs.trainers.transformers_rows import NO_LOSS, Arrangement, DecoderRows, ModelNeeds, for_decoder

# Two rows, whose first documents are changed to see whether the others notice.
_SEGMENTS = np.array([[1, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 0], [1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 3, 3, 3]])
_FOR_FLASH_ATTENTION = frozenset(("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"))
# As a share of the largest logit. A mixture of experts rounds a token's logits differently beside other tokens.
_ROUNDING = 2e-6
# Padding may move a typical token's logits by this share too. That leaves room for rounding in half precision.
_ROUNDING_WHEN_PADDED = 0.125


def as_tensors(arguments: dict[str, Any]) -> dict[str, Any]:
    torch = importlib.import_module("torch")

    def converted(name: str, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        return torch.from_numpy(value.astype(np.int32 if name.startswith(("seq_idx", "cu_seq")) else np.int64))

    return {name: converted(name, value) for name, value in arguments.items()}


def accelerate_state() -> dict[str, Any]:
    """How `Trainer` or accelerate has set this process up, if one has."""
    return getattr(getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None), "_shared_state", {})


def needs_of(wrapped: Any) -> ModelNeeds:
    """The answer is kept on the model, for as long as what decides it stays the same."""
    torch = importlib.import_module("torch")
    is_wrapped = isinstance(wrapped, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel)
    model = wrapped.module if is_wrapped else wrapped
    config = model.config.get_text_config(decoder=True)
    # DataParallel cuts every tensor along its first axis, and `Trainer` uses it wherever it finds several GPUs.
    is_scattered = isinstance(wrapped, torch.nn.DataParallel) or (
        torch.cuda.device_count() > 1 and not torch.distributed.is_initialized()
    )
    attention = str(getattr(config, "_attn_implementation", ""))
    key = attention, is_scattered, getattr(config, "output_router_logits", None), str(model.device)
    known = vars(model).setdefault("_seqio_vocabs_needs", {})
    if key not in known:
        known[key] = _Probe(model, config, "flash" in attention, is_scattered).needs()
        # Such a model has a loss function of its own, which doesn't divide by "num_items_in_batch".
        if len(known) == 1 and (known[key].is_encoder_decoder or not known[key].follows_shift_labels):
            model.register_forward_hook(_zero_for_filler, with_kwargs=True)
    return known[key]


def _zero_for_filler(model: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    """Makes the loss 0 where there is no label. The model's own mean over no tokens is NaN."""
    if kwargs.get("labels") is not None and getattr(output, "loss", None) is not None:
        output.loss = output.loss.where((kwargs["labels"] != NO_LOSS).any().to(output.loss.device), 0)


class _Probe:
    def __init__(self, model: Any, config: Any, uses_flash_attention: bool, is_scattered: bool) -> None:
        self._model, self._config, self._torch = model, config, importlib.import_module("torch")
        self._uses_flash_attention, self._is_scattered = uses_flash_attention, is_scattered
        size = config.vocab_size
        self._ids, self._other_ids = np.random.default_rng(0).integers(size // 4, size // 2, (2, *_SEGMENTS.shape))

    def needs(self) -> ModelNeeds:
        config = self._config
        pad_id = getattr(config, "pad_token_id", None)
        ends = np.ravel(getattr(config, "eos_token_id", []))
        is_own_token = pad_id is not None and 0 <= pad_id < config.vocab_size and pad_id not in ends
        safe = ModelNeeds(
            longest_row=getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None),
            chunk=getattr(config, "attention_chunk_size", None),
            pad_id=pad_id if is_own_token else None,
            is_encoder_decoder=bool(self._model.config.is_encoder_decoder),
        )
        if safe.is_encoder_decoder:
            return safe
        try:
            with self._evaluating():
                alone, safe = self._logits_alone(), self._with_labels(safe)
                packed = next((needs for needs in self._candidates(safe) if self._keeps_apart(needs, alone)), None)
                is_usable = packed is not None or self._ignores_padding(safe, alone)
        except Exception as error:  # A model may fail in any way.
            raise DataError(
                f"The model can't be run on a few tokens, to find out what it needs ({error!r}).",
                "Pass a causal language model that is on its device. If it shifts its labels itself, as all but BART's "
                "kind do, you can also pass none.",
            ) from error
        if not is_usable:
            raise DataError(
                "The model gives a document other logits when its row is padded, in spite of the attention mask. So "
                "its loss would be wrong in any batch.",
                "Use a model that follows the attention mask, or give this one a single document at a time yourself.",
            )
        if packed is None:
            return safe
        # With positions of its own, a longer row fails only where the model keeps a mask of a fixed size.
        has_mask = any(x.ndim > 2 and x.shape[-1] == safe.longest_row for x in self._model.buffers())
        return packed if has_mask else packed._replace(longest_row=None)

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self._model.modules()]
        self._model.eval()
        try:
            with self._torch.no_grad(), self._torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
                yield
        finally:
            for module, is_training in modes:
                module.training = is_training

    def _run(self, **arguments: Any) -> Any:
        tensors = as_tensors(arguments).items()
        return self._model(**{name: x.to(self._model.device) if hasattr(x, "to") else x for name, x in tensors})

    def _logits(self, **arguments: Any) -> np.ndarray:
        """Those of the given tokens. Prompt tuning puts more before them."""
        return self._run(**arguments).logits[:, -arguments["input_ids"].shape[1] :].float().cpu().numpy()

    def _logits_alone(self) -> np.ndarray:
        """[tokens, vocabulary]: those of all the documents, each run by itself."""
        documents = (row[at == n][None] for row, at in zip(self._ids, _SEGMENTS, strict=True) for n in (1, 2, 3))
        return np.concatenate([self._logits(input_ids=ids, attention_mask=np.ones_like(ids))[0] for ids in documents])

    def _with_labels(self, needs: ModelNeeds) -> ModelNeeds:
        """Fills in how the model computes its loss."""
        ids = self._ids[:1, :4]
        given: dict[str, Any] = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        logits = self._logits(**given)[0]
        # Of two labels for one place, the losses differ as their logits do: at that place, or at the one before.
        pair = [int(pick(logits[1] - logits[2])) for pick in (np.argmax, np.argmin)]
        labels = [np.array([[NO_LOSS, NO_LOSS, label, NO_LOSS]]) for label in pair]
        outputs = [self._run(**given, labels=x) for x in labels]
        gap = float(outputs[1].loss - outputs[0].loss)
        before, here = (abs(logits[place, pair[0]] - logits[place, pair[1]] - gap) for place in (1, 2))
        losses = {}
        for name, value in ("shift_labels", labels[1]), ("num_items_in_batch", 1), ("use_cache", False):
            with contextlib.suppress(TypeError, ValueError):  # Prompt tuning lengthens only the labels.
                losses[name] = float(self._run(**given, labels=labels[0], **{name: value}).loss)
        return needs._replace(
            takes=frozenset(losses),
            shifts_labels=bool(before <= here),
            follows_shift_labels=losses.get("shift_labels") not in (None, float(outputs[0].loss)),
            counts_padding=getattr(outputs[0], "aux_loss", None) is not None,
        )

    def _candidates(self, safe: ModelNeeds) -> Iterator[ModelNeeds]:
        """From the cheapest on. Without FlashAttention, one long row takes more memory than padding does."""
        arrangements: list[Arrangement] = [] if safe.counts_padding else ["packed rows"]
        arrangements += ["one flat row"] if self._uses_flash_attention or not safe.counts_padding else []
        if self._is_scattered:
            arrangements = [] if self._uses_flash_attention or safe.counts_padding else ["packed rows"]
        boundaries = frozenset() if self._is_scattered else _FOR_FLASH_ATTENTION
        for arrangement in arrangements:
            for more in boundaries, boundaries | {"seq_idx"}:
                yield safe._replace(arrangement=arrangement, takes=safe.takes | more)

    def _logits_together(self, ids: np.ndarray, needs: ModelNeeds) -> np.ndarray:
        """[tokens, vocabulary]: those of all the documents, run as one batch in this arrangement."""
        arguments = for_decoder(DecoderRows(ids, np.full_like(ids, NO_LOSS), _SEGMENTS), needs._replace(chunk=None))
        logits = self._logits(**{name: x for name, x in arguments.items() if "labels" not in name})
        if needs.arrangement == "one flat row":
            return logits[0]
        return logits[arguments.get("attention_mask", _SEGMENTS) > 0]

    def _ignores_padding(self, needs: ModelNeeds, alone: np.ndarray) -> bool:
        moved = np.abs(self._logits_together(self._ids, needs) - alone).max(1)
        # A model that forbids some tokens with infinite logits gives NaN here, which is no reason to refuse it.
        return not np.median(moved) > _ROUNDING_WHEN_PADDED * np.abs(alone).max()

    def _keeps_apart(self, needs: ModelNeeds, alone: np.ndarray) -> bool:
        is_changed = _SEGMENTS == 1
        is_changed[:, 2] = False  # That token must notice. In a model whose mixing starts at zero, it doesn't.
        try:
            logits = self._logits_together(self._ids, needs)
            changed = self._logits_together(np.where(is_changed, self._other_ids, self._ids), needs)
        except Exception:  # The model refuses this arrangement, in its own way.
            return False
        scale, moved = np.abs(alone).max(), np.abs(logits - changed).max(1)
        # Rows of another shape are rounded differently, so this only finds wrong positions.
        tolerance = max(16 * self._torch.finfo(self._model.dtype).eps, 1e-4)
        are_apart = moved[_SEGMENTS[_SEGMENTS > 0] > 1].max() <= _ROUNDING * scale < moved[2]
        return bool(are_apart and np.abs(logits - alone).max() <= tolerance * scale)
