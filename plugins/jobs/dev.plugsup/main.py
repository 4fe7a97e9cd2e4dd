"""Runs tools in the background.

The calls and their results live in the host. A run's state is only a card for each job, by its
id, so the next process carries on where a killed one stopped.
"""

import json
import os
import time

from plugsup import Extension, Refused

MAX_RUNNING = 15
# Fewer than the host keeps results for, and few enough for the state's size.
MAX_CARDS = 200
MAX_WAIT_SECONDS = 120
FINISH_SECONDS = 5
PROGRESS_SECONDS = 5
INLINE_BYTES = 2048
LABEL_BYTES = 200
# As many as fit into one answer. The rest come a turn later.
MAX_ANNOUNCED = 20

ID = {"id": {"type": "string", "description": "From job_start."}}
FLAGS = {"self_gated": True, "parallel": True, "bookkeeping": True}
READS = {**FLAGS, "annotations": {"readOnlyHint": True}}

ext = Extension(options={})
# A run's id for each start that the host has yet to answer.
starting = []


@ext.tool(
    "Start another tool in the background, and get a job id at once. You are told when it ends.",
    {
        "tool": {"type": "string", "minLength": 1, "maxLength": 128},
        "arguments": {"type": "object", "description": "That tool's arguments."},
        "label": {"type": "string", "description": "A few words to know the job by."},
    },
)
def job_start(run, tool, arguments=None, label=""):
    refresh(run)
    if len(running(run)) + starting.count(run.id) >= MAX_RUNNING:
        raise Refused(f"{MAX_RUNNING} jobs are running already. Wait for one, or cancel one.")
    starting.append(run.id)
    try:
        ticket = run.ask("tools/start", tool=tool, arguments=arguments or {})["ticket"]
    finally:
        starting.remove(run.id)
    # Not a counter: an id from before a resume, or from a parent, must not find a new job.
    id = f"job-{os.urandom(4).hex()}"
    title = one_line(f"{tool}: {label}" if label else tool)
    run.state[id] = {"id": id, "title": title, "ticket": ticket, "state": "running", "told": False}
    ended = [job for job in run.state.values() if job["state"] != "running"]
    for job in sorted(ended, key=lambda job: not job["told"])[: max(0, len(run.state) - MAX_CARDS)]:
        del run.state[job["id"]]
    return heading(run.state[id])


@ext.tool("List this run's jobs and their states.", **READS)
def job_list(run):
    refresh(run)
    return "\n".join(map(heading, run.state.values())) or "There are no jobs."


@ext.tool("Get a job's state, and its result if it has ended.", ID, **READS)
def job_status(run, id):
    job = find(run, id)
    return report(run, job, look(run, job))


@ext.tool(
    "Wait for a job to end, and get its result. Running out of time does not cancel it.",
    {**ID, "timeout_seconds": {"type": "number", "minimum": 0, "description": "At most 120."}},
    **READS,
)
def job_wait(run, id, timeout_seconds=MAX_WAIT_SECONDS):
    job = find(run, id)
    deadline = time.monotonic() + min(timeout_seconds, MAX_WAIT_SECONDS)
    while True:
        result = look(run, job, min(PROGRESS_SECONDS, max(0, deadline - time.monotonic())))
        if job["state"] != "running" or time.monotonic() >= deadline:
            return report(run, job, result)
        run.progress(heading(job))  # Or the wait could outlast its own call's timeout.


@ext.tool("Cancel a job.", ID, **FLAGS)
def job_cancel(run, id):
    job = find(run, id)
    run.ask("tools/cancel", tickets=[job["ticket"]])
    return report(run, job, look(run, job))


@ext.on("step_interceptor")
def announce(run, step):
    return {"additional_contexts": news(run)}


@ext.on("stop_interceptor")
def hold_the_finish(run, finish):
    texts = news(run)
    if not texts and running(run):
        tickets = [job["ticket"] for job in running(run)]
        run.ask("tools/wait", tickets=tickets, seconds=FINISH_SECONDS)
        texts = news(run)
    if left := "\n".join(map(heading, running(run))):
        texts.append(f"Before you finish, use job_wait or job_cancel on these:\n{left}")
    return {"inject": texts, "note": "background jobs were outstanding"} if texts else None


def find(run, id):
    if id not in run.state:
        raise Refused(f"The job {one_line(id)} is unknown. job_list shows this run's jobs.")
    return run.state[id]


def running(run):
    return [job for job in run.state.values() if job["state"] == "running"]


def refresh(run):
    # One at a time, since several results together may be too large for a message.
    for job in running(run):
        look(run, job)


def look(run, job, seconds=0):
    """Brings the card up to date, and returns the tool's result, if the host has one."""
    (errand,) = run.ask("tools/wait", tickets=[job["ticket"]], seconds=seconds)["errands"]
    result = errand.get("result")
    if job["state"] == "running":
        done = "failed" if (result or {}).get("isError") else "succeeded"
        job["state"] = {"done": done, "unknown": "failed"}.get(errand["state"], errand["state"])
    return result


def news(run):
    """A text for each job whose end the model has not heard of."""
    untold = [job for job in run.state.values() if not job["told"]]
    ended = []
    for job in untold:
        result = look(run, job)
        if job["state"] != "running" and len(ended) < MAX_ANNOUNCED:
            text, media = split(result)
            is_short = not media and len(text.encode()) <= INLINE_BYTES
            ended.append((job, text if is_short else "job_status has its result."))
    # Another handler may have told it while this one waited.
    texts = [f"{heading(job)}\n{text}".rstrip() for job, text in ended if not job["told"]]
    for job, _ in ended:
        job["told"] = True
    return texts


def report(run, job, result):
    job["told"] = job["state"] != "running"
    text, media = split(result)
    if result is None and job["state"] in ("succeeded", "failed"):
        text = "Its result is no longer kept."
    text = cut(f"{heading(job)}\n{text}" if text else heading(job), run.info["limits"])
    return {"content": [{"type": "text", "text": text}, *media]}


def heading(job):
    return f"{job['id']} ({job['title']}): {job['state']}"


def split(result):
    """A result's text, and its images and sounds."""
    texts, media = [], []
    content = (result or {}).get("content")
    for block in content if isinstance(content, list) else []:
        kind = block.get("type") if isinstance(block, dict) else None
        if kind in ("image", "audio"):
            media.append(block)
        else:
            is_text = kind == "text" and isinstance(block.get("text"), str)
            texts.append(block["text"] if is_text else json.dumps(block, ensure_ascii=False))
    if not texts and (result or {}).get("structuredContent") is not None:
        texts.append(json.dumps(result["structuredContent"], ensure_ascii=False))
    return "\n".join(texts), media


def cut(text, limits):
    data, limit = text.encode(), limits["max_tool_result_len"]
    if not 0 < limit < len(data):
        return text
    gap = f"\n[... cut from {len(data)} bytes ...]\n"
    room = max(0, limit - len(gap))
    head, tail = data[: room * 2 // 3], data[len(data) - room // 3 :]
    return head.decode(errors="ignore") + gap + tail.decode(errors="ignore")


def one_line(text):
    plain = "".join(each if each.isprintable() else " " for each in text[:LABEL_BYTES])
    return plain.encode()[:LABEL_BYTES].decode(errors="ignore")


ext.serve()
