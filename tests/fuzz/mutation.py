"""Damage an input: its bytes, or the value on one of its lines that is JSON."""

import json
import re

SPECIAL_BYTES = [
    *(bytes([mark]) for mark in b"\0\t\n\r \"#$%&'*,-./:;<=>?@[\\]{|}~\x1b\x7f\xff"),
    *(
        character.encode()
        for character in "\x85\xa0\xdf\u0130\u0661\u2028\u202e\u3002\ufeff\U0001f600"
    ),
    *(b"\r\n", b"..", b"../", b"${", b"\\u0000", b"\\ud83d", b"\\ude00", b"\xed\xa0\x80", b"1e999"),
]
ODD_VALUES = [
    None,
    True,
    False,
    0,
    -1,
    1.5,
    2**63,
    10**310,
    1e308,
    "",
    " ",
    "\0",
    "\ud83d",
    [],
    {},
    [[]],
]


def pieces(data, rng):
    """Cut `data` into pieces at random."""
    cuts = sorted(rng.randint(0, len(data)) for _ in range(rng.choice((1, 3, 30))))
    return [data[a:b] for a, b in zip([0, *cuts], [*cuts, len(data)], strict=True) if a < b]


class Mutator:
    """Makes a damaged copy of an input, with material from the `seeds` and from `words`."""

    def __init__(self, seeds, words, max_bytes):
        self._max_bytes = max_bytes
        self._lines = [line for seed in seeds for line in seed.split(b"\n")]
        self._words = [word.encode() for word in words] * 3 + SPECIAL_BYTES
        self._words += sorted(set(re.findall(rb"\w+", b" ".join(seeds))))
        slots = [slot for line in self._lines for slot in _slots(_parse_json(line))]
        self._members = [(key, json.dumps(container[key])) for container, key in slots]

    def __call__(self, data, rng):
        lines = data.split(b"\n")
        for _ in range(rng.choice((1, 1, 1, 2, 3, 6))):
            at = rng.choices(range(len(lines)), [min(len(line), 200) + 1 for line in lines])[0]
            roll = rng.random()
            if roll < 0.08:
                lines.insert(at, rng.choice(self._lines))
            elif (
                roll < 0.85 and self._members and (slots := _slots(value := _parse_json(lines[at])))
            ):
                self._mutate_value(*rng.choice(slots), slots, rng)
                text = json.dumps(value, ensure_ascii=rng.random() < 0.7)
                lines[at] = text.encode(errors="surrogatepass")
            else:
                lines[at] = self._mutate_bytes(lines[at], rng)
        return b"\n".join(lines)[: self._max_bytes]

    def _mutate_value(self, container, key, slots, rng):
        name, text = rng.choice(self._members)
        match rng.randrange(8):
            case 0:
                del container[key]
            case 1:
                container[key] = json.loads(json.dumps(rng.choice(ODD_VALUES)))
            case 2:
                other, place = rng.choice(slots)
                container[key] = json.loads(json.dumps(other[place]))
            case 3 if isinstance(container, dict):
                container[str(name)] = json.loads(text)
            case 3:
                container += json.loads(json.dumps([container[key]] * rng.choice((1, 1, 1, 40))))
            case 4 if isinstance(container, dict):
                container[self._mutate_text(key, rng)] = container.pop(key)
            case 5 | 6 if isinstance(container[key], str):
                container[key] = self._mutate_text(container[key], rng)
            case _:
                alike = [text for name, text in self._members if name == key]
                container[key] = json.loads(rng.choice(alike or [text]))

    def _mutate_text(self, text, rng):
        return self._mutate_bytes(text.encode(errors="replace"), rng).decode(errors="replace")

    def _mutate_bytes(self, data, rng):
        start = rng.choice((0, len(data), *[rng.randint(0, len(data))] * 4))
        end = start + rng.choice((0, 0, 1, 2, 8, len(data)))
        new = rng.choice([b"", data[start:end] * 2, *rng.choices(self._words, k=4)])
        # Long runs are what finds a pattern that backtracks.
        times = rng.choices((1, 3, 70, 300, self._max_bytes), (90, 4, 3, 2, 1))[0]
        return data[:start] + new * min(times, self._max_bytes // 2 // (len(new) or 1)) + data[end:]


def _parse_json(line):
    try:
        return json.loads(line) if line.count(b"[") + line.count(b"{") < 400 else None
    except ValueError:
        return None


def _slots(value):
    """Every position in a JSON value, as (container, key)."""
    keys = range(len(value)) if isinstance(value, list) else value if type(value) is dict else ()
    return [slot for key in keys for slot in ((value, key), *_slots(value[key]))]
