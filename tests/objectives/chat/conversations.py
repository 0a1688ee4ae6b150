"""Conversations whose words say who wrote them: the model must generate each OUT word, and no IN word."""

import json

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": f"INdescription of {name}",
            "parameters": {
                "type": "object",
                "properties": {argument: {"type": "string", "description": "INargument"}},
                "required": [argument],
            },
        },
    }
    for name, argument in (("tide", "port"), ("moon", "day"))
]


def system(content="INsystem Be brief."):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def answer(content, reasoning=None, **more):
    thought = {"reasoning_content": reasoning, "thinking": reasoning} if reasoning else {}
    return {"role": "assistant", "content": content, **thought, **more}


def calls(*values, content="", reasoning=None):
    functions = [("tide", "port"), ("moon", "day")]
    made = [
        {"id": f"{value:0<9}"[:9].swapcase(), "type": "function", "function": {"name": name, "arguments": {key: value}}}
        for value, (name, key) in zip(values, functions, strict=False)
    ]
    return answer(content, reasoning, tool_calls=made)


def result(value, content, name="tide"):
    return {"role": "tool", "name": name, "tool_call_id": f"{value:0<9}"[:9].swapcase(), "content": content}


def in_parts(messages):
    return [
        message | {"content": [{"type": "text", "text": text}]}
        if isinstance(text := message.get("content"), str)
        else message
        for message in messages
    ]


def with_arguments_as_text(messages):
    """As OpenAI's API has them."""
    copies = json.loads(json.dumps(messages))
    for call in (call for message in copies for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return copies


ONE = [user("INa When is low tide?"), answer("OUTa At 6:40.")]
SEVERAL = [system(), *ONE, user("INb 海藻?"), answer("OUTb Kelp 🦀 OUTc"), user("INc And 7?"), answer("OUTd 7")]
CALL = [user("INa Tide at Leith?"), calls("OUTa"), result("OUTa", "INb 6:40"), answer("OUTb At 6:40.")]
# By name: the messages, the tools and the template's options.
CASES = {
    "one turn": (ONE, None, {}),
    "several turns": (SEVERAL, None, {}),
    "content in parts": (in_parts(SEVERAL[1:]), None, {}),
    "space around texts": ([user(" INa hm \n"), answer("\nOUTa so \n\n"), user("INb\t"), answer(" OUTb ")], None, {}),
    "the same words twice": ([user("six"), answer("six"), user("six"), answer("six")], None, {}),
    "reasoning": ([user("INa 2+2?"), answer("OUTb Four.", "OUTa Add.")], None, {}),
    "reasoning in each turn": (
        [user("INa 2+2?"), answer("OUTb Four.", "OUTa Add."), user("INb 3+3?"), answer("OUTd Six.", "OUTc Again.")],
        None,
        {},
    ),
    "thinking off": (SEVERAL, None, {"enable_thinking": False}),
    "thinking on": ([user("INa 2+2?"), answer("OUTb Four.", "OUTa Add.")], None, {"enable_thinking": True}),
    "tools that aren't called": ([system(), *ONE], TOOLS, {}),
    "a call at the end": (CALL[:2], TOOLS, {}),
    "a call, its result and the answer": ([system(), *CALL, user("INc Thanks."), answer("OUTc Gladly.")], TOOLS, {}),
    "a call with text and reasoning": (
        [CALL[0], calls("OUTa", reasoning="OUTc Look."), CALL[2], calls("OUTd", content="OUTe Once more.")],
        TOOLS,
        {},
    ),
    "two calls in a row": ([*CALL[:3], calls("OUTc"), result("OUTc", "INc 7:10"), CALL[3]], TOOLS, {}),
    "calls with null content": (
        [CALL[0], calls("OUTa", content=None), CALL[2], calls("OUTc", content=None), result("OUTc", "INc 7"), CALL[3]],
        TOOLS,
        {},
    ),
    "a call without content": (
        [CALL[0], {key: x for key, x in CALL[1].items() if key != "content"}, *CALL[2:]],
        TOOLS,
        {},
    ),
    "two calls at once": (
        [CALL[0], calls("OUTa", "OUTc"), CALL[2], result("OUTc", "INc full", "moon"), CALL[3]],
        TOOLS,
        {},
    ),
}
