"""Damage an input: its bytes, or the value on one of its lines that is JSON."""

import json
import re

MARKS = [
    *(bytes([mark]) for mark in b"\0\t\n\r \"#$%&'*,-./:;<=>?@[\\]{|}~\x1b\x7f\xff"),
    *(each.encode() for each in "\x85\xa0\xdf\u0130\u0661\u2028\u202e\u3002\ufeff\U0001f600"),
    *(b"\r\n", b"..", b"../", b"${", b"\\u0000", b"\\ud83d", b"\\ude00", b"\xed\xa0\x80", b"1e999"),
]
ODD = [None, True, False, 0, -1, 1.5, 2**63, 10**310, 1e308, "", " ", "\0", "\ud83d", [], {}, [[]]]


def pieces(data, chance):
    """`data`, cut at random."""
    cuts = sorted(chance.randint(0, len(data)) for _ in range(chance.choice((1, 3, 30))))
    return [data[a:b] for a, b in zip([0, *cuts], [*cuts, len(data)], strict=True) if a < b]


class Mutator:
    def __init__(self, seeds, words, most):
        self._most = most
        self._lines = [line for seed in seeds for line in seed.split(b"\n")]
        self._words = [word.encode() for word in words] * 3 + MARKS
        self._words += sorted(set(re.findall(rb"\w+", b" ".join(seeds))))
        slots = [slot for line in self._lines for slot in _slots(_read(line))]
        self._members = [(key, json.dumps(holder[key])) for holder, key in slots]

    def __call__(self, data, chance):
        lines = data.split(b"\n")
        for _ in range(chance.choice((1, 1, 1, 2, 3, 6))):
            at = chance.choices(range(len(lines)), [min(len(each), 200) + 1 for each in lines])[0]
            roll = chance.random()
            if roll < 0.08:
                lines.insert(at, chance.choice(self._lines))
            elif roll < 0.85 and self._members and (slots := _slots(value := _read(lines[at]))):
                self._alter(*chance.choice(slots), slots, chance)
                text = json.dumps(value, ensure_ascii=chance.random() < 0.7)
                lines[at] = text.encode(errors="surrogatepass")
            else:
                lines[at] = self._scratch(lines[at], chance)
        return b"\n".join(lines)[: self._most]

    def _alter(self, holder, key, slots, chance):
        name, text = chance.choice(self._members)
        match chance.randrange(8):
            case 0:
                del holder[key]
            case 1:
                holder[key] = json.loads(json.dumps(chance.choice(ODD)))
            case 2:
                other, place = chance.choice(slots)
                holder[key] = json.loads(json.dumps(other[place]))
            case 3 if isinstance(holder, dict):
                holder[str(name)] = json.loads(text)
            case 3:
                holder += json.loads(json.dumps([holder[key]] * chance.choice((1, 1, 1, 40))))
            case 4 if isinstance(holder, dict):
                holder[self._text(key, chance)] = holder.pop(key)
            case 5 | 6 if isinstance(holder[key], str):
                holder[key] = self._text(holder[key], chance)
            case _:
                alike = [text for name, text in self._members if name == key]
                holder[key] = json.loads(chance.choice(alike or [text]))

    def _text(self, text, chance):
        return self._scratch(text.encode(errors="replace"), chance).decode(errors="replace")

    def _scratch(self, data, chance):
        start = chance.choice((0, len(data), *[chance.randint(0, len(data))] * 4))
        end = start + chance.choice((0, 0, 1, 2, 8, len(data)))
        new = chance.choice([b"", data[start:end] * 2, *chance.choices(self._words, k=4)])
        # Long runs are what finds a pattern that backtracks.
        times = chance.choices((1, 3, 70, 300, self._most), (90, 4, 3, 2, 1))[0]
        return data[:start] + new * min(times, self._most // 2 // (len(new) or 1)) + data[end:]


def _read(line):
    try:
        return json.loads(line) if line.count(b"[") + line.count(b"{") < 400 else None
    except ValueError:
        return None


def _slots(value):
    """Each place in a value, as its holder and its key."""
    keys = range(len(value)) if isinstance(value, list) else value if type(value) is dict else ()
    return [slot for key in keys for slot in ((value, key), *_slots(value[key]))]
