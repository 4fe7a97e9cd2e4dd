"""Gives the model a tool that parks the run: pauses it until the user answers a question.

The host keeps the question, so this plugin has no state.
"""

from plugsup import Extension, Refused

QUESTION_BYTES = 2000
MAX_OPTIONS = 8
OPTION_BYTES = 200
OPTION = {
    "type": "object",
    "properties": {"label": {"type": "string"}, "description": {"type": "string"}},
    "required": ["label"],
}

ext = Extension(options={})


@ext.begin_run
def begin(run):
    if run.info["depth"] or "run/park" not in run.info["services"]:
        run.decline()


@ext.tool(
    "Put a question to the person, when you can't go on without their answer. "
    "The answer comes as their next message.",
    {
        "question": {"type": "string"},
        "options": {"type": "array", "items": OPTION, "description": "Up to 8 choices."},
        "multi": {"type": "boolean", "description": "Whether several may be chosen."},
    },
    self_gated=True,
)
def ask(run, question, options=(), multi=False):
    if not (question := clip(question, QUESTION_BYTES)):
        raise Refused("The question is blank.")
    choices = [
        {key: clip(option.get(key, ""), OPTION_BYTES) for key in ("label", "description")}
        for option in options
        if option["label"].strip()
    ][:MAX_OPTIONS]
    run.ask("run/park", call=run.call, question=question, options=choices, multi=multi)
    return "Waiting for the person's answer."


def clip(text, size):
    """Strip a text and cut it to `size` bytes of UTF-8, without splitting a character."""
    return text.strip().encode()[:size].decode(errors="ignore")


ext.serve()
