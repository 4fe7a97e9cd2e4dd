"""Runs tools in the background, as jobs, and tells the model when each has ended.

The calls and their results live in the host. The run's state has only a small record for each job,
by its id, so the next process carries on where a killed one stopped. In a record, "ticket" is the
host's name for the call, and "told" says whether the model has heard of its end.
"""

import json
import os
import time

from plugsup import Extension, Refused

MAX_RUNNING = 15
# Fewer jobs than the host keeps results for, and few enough to fit in the run's state.
MAX_JOBS = 200
MAX_WAIT_SECONDS = 120
FINISH_SECONDS = 5
PROGRESS_SECONDS = 5
INLINE_BYTES = 2048
LABEL_BYTES = 200
# As many ended jobs as fit into one answer. The rest are announced a turn later.
MAX_ANNOUNCED = 20

ID = {"id": {"type": "string", "description": "From job_start."}}
FLAGS = {"self_gated": True, "parallel": True, "bookkeeping": True}
READ_FLAGS = {**FLAGS, "annotations": {"readOnlyHint": True}}

ext = Extension(options={})
# Holds a run's id once for each of its `job_start` calls that the host has yet to answer.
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
    ended.sort(key=lambda job: not job["told"])
    for job in ended[: max(0, len(run.state) - MAX_JOBS)]:
        del run.state[job["id"]]
    return heading(run.state[id])


@ext.tool("List this run's jobs and their states.", **READ_FLAGS)
def job_list(run):
    refresh(run)
    return "\n".join(map(heading, run.state.values())) or "There are no jobs."


@ext.tool("Get a job's state, and its result if it has ended.", ID, **READ_FLAGS)
def job_status(run, id):
    job = find_job(run, id)
    return report(run, job, poll(run, job))


@ext.tool(
    "Wait for a job to end, and get its result. Running out of time does not cancel it.",
    {**ID, "timeout_seconds": {"type": "number", "minimum": 0, "description": "At most 120."}},
    **READ_FLAGS,
)
def job_wait(run, id, timeout_seconds=MAX_WAIT_SECONDS):
    job = find_job(run, id)
    deadline = time.monotonic() + min(timeout_seconds, MAX_WAIT_SECONDS)
    while True:
        result = poll(run, job, min(PROGRESS_SECONDS, max(0, deadline - time.monotonic())))
        if job["state"] != "running" or time.monotonic() >= deadline:
            return report(run, job, result)
        run.progress(heading(job))  # Or the wait could outlast its own call's timeout.


@ext.tool("Cancel a job.", ID, **FLAGS)
def job_cancel(run, id):
    job = find_job(run, id)
    run.ask("tools/cancel", tickets=[job["ticket"]])
    return report(run, job, poll(run, job))


@ext.on("step_interceptor")
def announce(run, step):
    return {"additional_contexts": announcements(run)}


@ext.on("stop_interceptor")
def delay_finish(run, finish):
    """Send a final answer back while any job is running, or has ended unannounced."""
    texts = announcements(run)
    if not texts and running(run):
        tickets = [job["ticket"] for job in running(run)]
        run.ask("tools/wait", tickets=tickets, seconds=FINISH_SECONDS)
        texts = announcements(run)
    if still_running := "\n".join(map(heading, running(run))):
        texts.append(f"Before you finish, use job_wait or job_cancel on these:\n{still_running}")
    return {"inject": texts, "note": "background jobs were outstanding"} if texts else None


def find_job(run, id):
    if id not in run.state:
        raise Refused(f"The job {one_line(id)} is unknown. job_list shows this run's jobs.")
    return run.state[id]


def running(run):
    return [job for job in run.state.values() if job["state"] == "running"]


def refresh(run):
    """Poll the running jobs one by one: several results together may be too large for a message."""
    for job in running(run):
        poll(run, job)


def poll(run, job, seconds=0):
    """Update a job's state, waiting up to `seconds`. Return its result, if the host has one."""
    (errand,) = run.ask("tools/wait", tickets=[job["ticket"]], seconds=seconds)["errands"]
    result = errand.get("result")
    if job["state"] == "running":
        if errand["state"] == "done":
            job["state"] = "failed" if (result or {}).get("isError") else "succeeded"
        else:
            job["state"] = "failed" if errand["state"] == "unknown" else errand["state"]
    return result


def announcements(run):
    """Return a text for each job whose end the model has not heard of, and mark it as told."""
    unannounced = [job for job in run.state.values() if not job["told"]]
    ended = []
    for job in unannounced:
        result = poll(run, job)
        if job["state"] != "running" and len(ended) < MAX_ANNOUNCED:
            text, media = split_content(result)
            is_short = not media and len(text.encode()) <= INLINE_BYTES
            ended.append((job, text if is_short else "job_status has its result."))
    # Another handler may have announced a job while this one waited.
    texts = [f"{heading(job)}\n{text}".rstrip() for job, text in ended if not job["told"]]
    for job, _ in ended:
        job["told"] = True
    return texts


def report(run, job, result):
    """Build the tool result that shows a job's state and result. That counts as announcing it."""
    job["told"] = job["state"] != "running"
    text, media = split_content(result)
    if result is None and job["state"] in ("succeeded", "failed"):
        text = "Its result is no longer kept."
    text = truncate(f"{heading(job)}\n{text}" if text else heading(job), run.info["limits"])
    return {"content": [{"type": "text", "text": text}, *media]}


def heading(job):
    return f"{job['id']} ({job['title']}): {job['state']}"


def split_content(result):
    """Split a tool result into its text, and its image and audio blocks."""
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


def truncate(text, limits):
    """Cut the middle out of a text that is over the run's limit for a tool result."""
    data, limit = text.encode(), limits["max_tool_result_len"]
    if not 0 < limit < len(data):
        return text
    gap = f"\n[... cut from {len(data)} bytes ...]\n"
    room = max(0, limit - len(gap))
    head, tail = data[: room * 2 // 3], data[len(data) - room // 3 :]
    return head.decode(errors="ignore") + gap + tail.decode(errors="ignore")


def one_line(text):
    plain = "".join(char if char.isprintable() else " " for char in text[:LABEL_BYTES])
    return plain.encode()[:LABEL_BYTES].decode(errors="ignore")


ext.serve()
