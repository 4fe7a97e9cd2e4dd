"""Build, change and show a plan. A plan is never changed in place.

It is `{"items": [...], "earlier": n}`, where n counts the completed items that have been dropped.
"""

from plugsup import Refused

MAX_ITEMS = 128
TEXT_BYTES = 160
ID_BYTES = 64
KEPT_COMPLETED = 5
SHOWN_BYTES = 2000
STATUSES = ["pending", "in_progress", "completed", "blocked", "abandoned"]
UNFINISHED = ["pending", "in_progress"]
# When not all items fit, they are chosen in this order of their status.
URGENCY = ["in_progress", "pending", "blocked", "completed", "abandoned"]


def from_items(items):
    return checked_plan([clean_item(item) for item in items], earlier=0)


def apply_operations(plan, operations):
    items = list(plan["items"])
    for operation in operations:
        action, id = operation["action"], clean_id(operation["id"])
        index = next((index for index, item in enumerate(items) if item.get("id") == id), None)
        if action == "add" and index is not None:
            raise Refused(f"The id {id} is in the plan already.")
        if action != "add" and index is None:
            raise Refused(f"The id {id} is not in the plan.")
        if action == "remove":
            del items[index]
            continue
        if not (item := operation.get("item")):
            raise Refused(f"To {action} {id}, give an item.")
        if item.get("id") and clean_id(item["id"]) != id:
            raise Refused(f"The item for {id} has another id.")
        item = clean_item({**item, "id": id})
        if action == "add":
            items.append(item)
        else:
            items[index] = item
    return checked_plan(items, plan["earlier"])


def checked_plan(items, earlier):
    """Make a plan of the items, keeping only the last few completed ones, or raise Refused."""
    ids = [item["id"] for item in items if "id" in item]
    for id in ids:
        if ids.count(id) > 1:
            raise Refused(f"The id {id} is used twice.")
    if sum(item["status"] == "in_progress" for item in items) > 1:
        raise Refused("Only one item may be in_progress.")
    completed = [index for index, item in enumerate(items) if item["status"] == "completed"]
    dropped = completed[:-KEPT_COMPLETED]
    items = [item for index, item in enumerate(items) if index not in dropped]
    if len(items) > MAX_ITEMS:
        raise Refused(f"A plan has {MAX_ITEMS} items at most.")
    return {"items": items, "earlier": earlier + len(dropped)}


def clean_item(item):
    kept = {"content": clip(one_line(item["content"])), "status": item["status"]}
    if not kept["content"]:
        raise Refused("An item's content is blank.")
    if item.get("id"):
        kept["id"] = clean_id(item["id"])
    if phase := clip(one_line(item.get("phase") or "")):
        kept["phase"] = phase
    return kept


def clean_id(id):
    """Refuse an id that is too long, since cutting it could make two ids the same."""
    if not 0 < len((id := one_line(id)).encode()) <= ID_BYTES:
        raise Refused(f"An id has 1 to {ID_BYTES} bytes.")
    return id


def one_line(text):
    return " ".join("".join(char if char.isprintable() else " " for char in text).split())


def clip(text):
    return text.encode()[:TEXT_BYTES].decode(errors="ignore")


def render(plan):
    """Word the plan for the model, within SHOWN_BYTES."""
    items = plan["items"]
    if not items:
        return "The plan is empty."
    heading = "Your plan:"
    if plan["earlier"]:
        heading += f"\n({plan['earlier']} completed earlier)"
    room = SHOWN_BYTES - len(f"{heading}\n({MAX_ITEMS} more not shown)")
    lines = {}
    for index in sorted(range(len(items)), key=lambda i: URGENCY.index(items[i]["status"])):
        text = render_item(items[index])
        if (room := room - len(text.encode()) - 1) < 0:
            break
        lines[index] = text
    rest = [f"({len(items) - len(lines)} more not shown)"] if len(lines) < len(items) else []
    return "\n".join([heading, *(lines[index] for index in sorted(lines)), *rest])


def render_item(item):
    id = f"{item['id']}: " if "id" in item else ""
    phase = f" (phase: {item['phase']})" if "phase" in item else ""
    return f"- [{item['status']}] {id}{item['content']}{phase}"
