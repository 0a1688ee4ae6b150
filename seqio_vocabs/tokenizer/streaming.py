"""Turns ids into text as they arrive."""

import abc
import codecs
from collections.abc import Callable

from seqio_vocabs.tokenizer.id_filter import IdFilter
from seqio_vocabs.tokenizer.token_bytes import TokenBytes

# A character has at most four bytes, so no more ids than this can belong to an unfinished one.
_UNSETTLED_IDS = 4
_EACH_BYTE = "seqio_vocabs.replace_each_byte"
codecs.register_error(_EACH_BYTE, lambda error: ("\ufffd", getattr(error, "start", 0) + 1))


class StreamDecoder(abc.ABC):
    """Turns the ids of one text into text as they arrive. A vocabulary's `stream_decoder()` returns one.

    The results of every `step` and of the final `flush` join to what `decode` gives.
    """

    def __init__(self, id_filter: IdFilter, truncate_at_eos: bool) -> None:
        self._filter = id_filter
        self._truncate_at_eos = truncate_at_eos
        self._is_first = True
        self._ended = False

    def step(self, id: int) -> str:
        """Takes the next `id`, and returns the text that it completes: none while a character is unfinished."""
        id = int(id)
        is_first, self._is_first = self._is_first, False
        if self._ended or (self._truncate_at_eos and self._filter.ends_text(id, is_first)):
            self._ended = True
            return self.flush()
        shown = self._filter.shown(id)
        return "" if shown < 0 else self._add(shown)

    @abc.abstractmethod
    def _add(self, id: int) -> str: ...

    @abc.abstractmethod
    def flush(self) -> str:
        """Returns the text that is still held back. Call it after the last id."""


class TableStream(StreamDecoder):
    def __init__(self, token_bytes: TokenBytes, id_filter: IdFilter, truncate_at_eos: bool) -> None:
        super().__init__(id_filter, truncate_at_eos)
        self._token_bytes = token_bytes
        self._at_start = True
        self._to_strip = token_bytes.strip_count
        self._utf8 = codecs.getincrementaldecoder("utf-8")(_EACH_BYTE if token_bytes.repair == "byte" else "replace")
        self._run = bytearray()

    def _add(self, id: int) -> str:
        token_bytes = self._token_bytes
        data = (token_bytes.first if self._at_start else token_bytes.later)[id]
        self._at_start &= id in token_bytes.keeps_start
        if token_bytes.repair != "sequence" and id not in token_bytes.byte_ids:
            return self.flush() + self._stripped(data.decode())
        if token_bytes.repair == "run":
            # One wrong byte spoils the whole run, so none of it is certain before it ends.
            self._run += data
            return ""
        return self._stripped(self._utf8.decode(data))

    def flush(self) -> str:
        run, self._run = self._run, bytearray()
        try:
            text = run.decode()
        except UnicodeDecodeError:
            text = "\ufffd" * len(run)
        return self._stripped(text + self._utf8.decode(b"", final=True))

    def _stripped(self, text: str) -> str:
        while self._to_strip and text:
            rest = text.removeprefix(self._token_bytes.strip)
            text, self._to_strip = rest, 0 if rest == text else self._to_strip - 1
        return text


class WindowStream(StreamDecoder):
    """For a decoder known only as a function: decodes the new ids after the last ones that gave text."""

    def __init__(self, decode: Callable[[list[int]], str], id_filter: IdFilter, truncate_at_eos: bool) -> None:
        super().__init__(id_filter, truncate_at_eos)
        self._decode = decode
        self._context: list[int] = []
        self._pending: list[int] = []

    def _add(self, id: int) -> str:
        self._pending.append(id)
        text = self._text_after(self._context, self._pending)
        if text and not text.endswith("\ufffd"):
            return self.flush()
        if len(self._pending) <= 2 * _UNSETTLED_IDS:
            return ""
        # A long run of broken bytes, or of ids without text, must not be decoded again at every step.
        settled, unsettled = self._pending[:-_UNSETTLED_IDS], self._pending[-_UNSETTLED_IDS:]
        head = self._text_after(self._context, settled)
        context = settled if head else self._context or settled[:1]
        if head + self._text_after(context, unsettled) != text:
            return ""
        self._context, self._pending = context, unsettled
        return head

    def flush(self) -> str:
        if not self._pending:
            return ""
        text = self._text_after(self._context, self._pending)
        self._context, self._pending = self._pending, []
        return text

    def _text_after(self, context: list[int], ids: list[int]) -> str:
        return self._decode(context + ids)[len(self._decode(context)) :]
