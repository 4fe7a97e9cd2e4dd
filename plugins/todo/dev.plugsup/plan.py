"""A plan's rules. A plan is {"items": [...], "earlier": n}, and is never changed in place."""

from plugsup import Refused

MAX_ITEMS = 128
TEXT_BYTES = 160
ID_BYTES = 64
KEPT_COMPLETED = 5
SHOWN_BYTES = 2000
STATUSES = ["pending", "in_progress", "completed", "blocked", "abandoned"]
# When not all fit, these are shown first.
URGENCY = ["in_progress", "pending", "blocked", "completed", "abandoned"]


def replaced(items):
    return settled([tidy(item) for item in items], 0)


def patched(plan, operations):
    items = list(plan["items"])
    for operation in operations:
        action, id = operation["action"], tidy_id(operation["id"])
        at = next((at for at, item in enumerate(items) if item.get("id") == id), None)
        if action == "add" and at is not None:
            raise Refused(f"The id {id} is in the plan already.")
        if action != "add" and at is None:
            raise Refused(f"The id {id} is not in the plan.")
        if action == "remove":
            del items[at]
            continue
        if not (item := operation.get("item")):
            raise Refused(f"To {action} {id}, give an item.")
        if item.get("id") and tidy_id(item["id"]) != id:
            raise Refused(f"The item for {id} has another id.")
        item = tidy({**item, "id": id})
        if action == "add":
            items.append(item)
        else:
            items[at] = item
    return settled(items, plan["earlier"])


def settled(items, earlier):
    ids = [item["id"] for item in items if "id" in item]
    for id in ids:
        if ids.count(id) > 1:
            raise Refused(f"The id {id} is used twice.")
    if sum(item["status"] == "in_progress" for item in items) > 1:
        raise Refused("Only one item may be in_progress.")
    old = [at for at, item in enumerate(items) if item["status"] == "completed"][:-KEPT_COMPLETED]
    items = [item for at, item in enumerate(items) if at not in old]
    if len(items) > MAX_ITEMS:
        raise Refused(f"A plan has {MAX_ITEMS} items at most.")
    return {"items": items, "earlier": earlier + len(old)}


def tidy(item):
    kept = {"content": clip(one_line(item["content"])), "status": item["status"]}
    if not kept["content"]:
        raise Refused("An item's content is blank.")
    if item.get("id"):
        kept["id"] = tidy_id(item["id"])
    if phase := clip(one_line(item.get("phase") or "")):
        kept["phase"] = phase
    return kept


def tidy_id(id):
    # Not clipped, since that could make two ids one.
    if not 0 < len((id := one_line(id)).encode()) <= ID_BYTES:
        raise Refused(f"An id has 1 to {ID_BYTES} bytes.")
    return id


def one_line(text):
    return " ".join("".join(each if each.isprintable() else " " for each in text).split())


def clip(text):
    return text.encode()[:TEXT_BYTES].decode(errors="ignore")


def unfinished(plan):
    return sum(item["status"] in ("pending", "in_progress") for item in plan["items"])


def shown(plan):
    items = plan["items"]
    if not items:
        return "The plan is empty."
    heading = "Your plan:"
    if plan["earlier"]:
        heading += f"\n({plan['earlier']} completed earlier)"
    room = SHOWN_BYTES - len(f"{heading}\n({MAX_ITEMS} more not shown)")
    lines = {}
    for at in sorted(range(len(items)), key=lambda at: URGENCY.index(items[at]["status"])):
        text = line(items[at])
        if (room := room - len(text.encode()) - 1) < 0:
            break
        lines[at] = text
    rest = [f"({len(items) - len(lines)} more not shown)"] if len(lines) < len(items) else []
    return "\n".join([heading, *(lines[at] for at in sorted(lines)), *rest])


def line(item):
    id = f"{item['id']}: " if "id" in item else ""
    phase = f" (phase: {item['phase']})" if "phase" in item else ""
    return f"- [{item['status']}] {id}{item['content']}{phase}"
