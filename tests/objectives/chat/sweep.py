"""Holds real chat templates to transformers' ids and masks, and to the marked words of conversations.py."""

import datetime
import functools
import itertools
import re
import tempfile
import warnings
from pathlib import Path

import jinja2

import seqio_vocabs as sv
from tests import samples
from tests.objectives.chat.conversations import CASES, SEVERAL, in_parts, with_arguments_as_text

RIGHT, REFUSED, NOT_RENDERED, LOSES_A_TURN = "right", "refused", "not rendered", "loses a turn"
# By the start of a template's name: its model's BOS, and the tokens that stop a turn, the first of them EOS.
FAMILIES = {
    "cohere": ("<BOS_TOKEN>", "<|END_OF_TURN_TOKEN|>"),
    "deepseek": ("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"),
    "diffusion_gemma": ("<bos>", "<eos>", "<turn|>", "<|tool_response>"),
    "gemma4": ("<bos>", "<eos>", "<turn|>", "<|tool_response>"),
    "gemma": ("<bos>", "<eos>", "<end_of_turn>"),
    "glm": (None, "<|endoftext|>", "<|user|>", "<|observation|>"),
    "gptoss": ("<|startoftext|>", "<|return|>", "<|call|>", "<|end|>"),
    "idefics": ("<|begin_of_text|>", "<end_of_utterance>"),
    "lfm": ("<|startoftext|>", "<|im_end|>"),
    "llama": ("<|begin_of_text|>", "<|eot_id|>", "<|eom_id|>"),
    "llava": ("<s>", "</s>", "<\\s>"),
    "muse": ("<|begin_of_text|>", "<|eot|>", "<|eom|>"),
    "nemotron": ("<s>", "<|im_end|>"),
    "phi": ("<s>", "<|endoftext|>", "<|end|>"),
    "qwen": (None, "<|im_end|>"),
    "smolvlm": ("<|im_start|>", "<end_of_utterance>"),
}
# These print no content that is a plain text.
TAKE_PARTS = ("idefics", "smolvlm", "llava")
_MARKER = r"<\|[\w|]+>|<\w+\|>|<(?:start|end)_of_\w+>|</?think>|</?tool_(?:call|response)>|<sop>|\[gMASK\]|\[/?INST\]"


def family_of(name):
    return next(family for family in FAMILIES if name.startswith(family))


@functools.cache
def tokenizers_of(family):
    """transformers' and ours: the model's own where it can be had, and else SmolLM2's with the family's markers."""
    import transformers

    bos, eos, *_ = FAMILIES[family]
    source = {"qwen": samples.path("qwen3"), "deepseek": samples.path("deepseek")}.get(family)
    file = source or samples.path("smollm2") / "tokenizer.json"
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_file=str(file), bos_token=bos, eos_token=eos)
    if not source:
        texts = [text for name, text in samples.chat_templates().items() if family_of(name) == family]
        markers = sorted(set(re.findall(_MARKER, "".join(texts))))
        theirs.add_tokens([marker for marker in markers if "think" not in marker], special_tokens=True)
        theirs.add_tokens([marker for marker in markers if "think" in marker])
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        ours = sv.Tokenizer.load(Path(folder))
    return theirs, ours


def judge(name, case):
    """One of the four verdicts, or what is wrong; and the text with its loss marked, or the reason."""
    (theirs, ours), template = tokenizers_of(family_of(name)), samples.chat_templates()[name]
    messages, tools, options = CASES[case]
    if name.startswith(TAKE_PARTS):
        messages = in_parts(messages)
    apply = functools.partial(theirs.apply_chat_template, chat_template=template, tools=tools, **options)
    if name == "deepseekv3":
        messages = with_arguments_as_text(messages)
    given = messages
    try:
        text = apply(messages, tokenize=False)
    except (jinja2.TemplateError, TypeError) as error:
        return NOT_RENDERED, str(error)
    # Such a template prints a list as Python spells it, or not at all. It must get the texts themselves.
    if case == "content in parts" and ("'type': " in text or "OUTa" not in text):
        text = apply(messages := SEVERAL[1:], tokenize=False)
    words = (re.findall("OUT[a-z]", str(message)) for message in messages if message["role"] == "assistant")
    loses_a_turn = any(own and not any(word in text for word in own) for own in words)
    # transformers prints the machine's date.
    options = options | {"today": datetime.date.today().isoformat()}
    try:
        with warnings.catch_warnings(action="ignore"):
            ids, weights = sv.encode_chat(ours, given, tools=tools, template=template, template_options=options)
    except sv.BadRecordError as error:
        return LOSES_A_TURN if loses_a_turn and "say nothing" in str(error) else REFUSED, str(error)
    if loses_a_turn:
        return "loss on a turn of which nothing is printed", text
    has_blocks = bool(re.search(r"{%-? *generation", template))
    expected = apply(messages, return_dict=True, return_assistant_tokens_mask=has_blocks)
    runs = [[id for id, _ in run] for _, run in itertools.groupby(zip(ids, weights, strict=True), lambda x: x[1])]
    parts = [""] * int(weights[0]) + [theirs.decode(run, clean_up_tokenization_spaces=False) for run in runs]
    shown = "".join(f"⟦{part}⟧" if index % 2 else part for index, part in enumerate(parts))
    if ids.tolist() != expected["input_ids"]:
        return "other ids", shown
    if has_blocks:
        return RIGHT if weights.tolist() == expected["assistant_masks"] else "another mask than transformers'", shown
    return _fault(parts, text, messages, apply, FAMILIES[family_of(name)][1:]) or RIGHT, shown


def prompt_faults(name):
    """The cases whose ids with the generation prompt aren't transformers', before their last message or after it."""
    (theirs, ours), template = tokenizers_of(family_of(name)), samples.chat_templates()[name]
    for case in "one turn", "several turns", "thinking off", "a call, its result and the answer":
        whole, tools, options = CASES[case]
        whole = in_parts(whole) if name.startswith(TAKE_PARTS) else whole
        for messages in whole[:-1], whole:
            messages = with_arguments_as_text(messages) if name == "deepseekv3" else messages
            given = {"tools": tools, "add_generation_prompt": True}
            try:
                expected = theirs.apply_chat_template(
                    messages, chat_template=template, return_dict=False, **given, **options
                )
            except (jinja2.TemplateError, TypeError):
                continue
            options = options | {"today": datetime.date.today().isoformat()}
            with warnings.catch_warnings(action="ignore"):
                ids, _ = sv.encode_chat(ours, messages, template=template, template_options=options, **given)
            if ids.tolist() != expected:
                yield case


def _fault(parts, text, messages, apply, stops):
    """`parts` are without and with loss, by turns."""
    learned, turns = parts[1::2], [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if re.search(r"IN[a-z]", "".join(learned)):
        return "loss on another's words"
    if re.search(r"OUT[a-z]", "".join(parts[::2])):
        return "no loss on the model's words"
    if len(learned) != len(turns):
        return f"{len(learned)} runs of loss for {len(turns)} turns"
    ends = list(itertools.accumulate(map(len, parts)))
    for index, part, start, end in zip(turns, learned, ends[::2], ends[1::2], strict=False):
        # GLM has no stop of its own, and so none at the end of the text.
        if not part.rstrip(" ").endswith(stops) and (end < len(text) or "<|user|>" not in stops):
            return f"message {index + 1} doesn't end in a stop"
        closed, prompt = (apply(messages[:index], tokenize=False, add_generation_prompt=x) for x in (False, True))
        # A token may lie across the prompt's end, and join its last space to the answer.
        if prompt != closed and text.startswith(prompt) and not (start <= len(prompt) and not prompt[start:].strip()):
            return f"the loss of message {index + 1} doesn't begin where its prompt ends"
    return None
