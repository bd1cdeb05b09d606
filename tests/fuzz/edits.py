"""Turns an input's bytes into choices, and choices into edits."""

import copy
import math

NUMBERS = [0, 1, 2, 3, 5, 7, 8, 16, 24, 31, 32, 33, 48, 64, 96, 128, 255, 256, 257, 512, 1024]
NUMBERS += [-1, 2**16, 2**20, 2**24, 2**24 + 1, 2**31 - 1, 2**31, 2**32, 2**63 - 1]
FLOATS = [0.0, -1.0, 0.5, 1.0, 4.0, 1e-38, 1e-29, 1e-9, 1e9, 1e29, 3e38, math.inf, math.nan]
TEXTS = ["", " ", "a", "a b", "a b c", "▁", "\n", "\0", "\\", "\\x", "]^-", "é", "𝔘", "\ud800", "²"]
TEXTS += ["<unk>", "<s>", "<0x0A>", "<think>", "<|im_end|>", "../x", "{{", "x" * 20_000]


class Choices:
    def __init__(self, data):
        self._bytes = iter(data)

    def below(self, count):
        digits = [next(self._bytes, 0) for _ in range(1 + (count > 256) + (count > 2**16))]
        return int.from_bytes(bytes(digits), "little") % max(count, 1)

    def of(self, options):
        options = list(options)
        return options[self.below(len(options))]

    def few(self):
        return range(1 + self.below(4) + self.below(2))

    def value(self, like=None, words=()):
        """Mostly of the type that it replaces."""
        kinds = [bool, int, float, str, list, dict, type(None)]
        kind = type(like) if type(like) in kinds[:4] and self.below(8) else self.of(kinds)
        if kind is list:
            item, count = self.value(self.of([0, 0.0, ""])), self.of([0, 1, 2, 3, 300])
            return [item] * (min(count, 2) if isinstance(item, list) else count)
        if kind is int and type(like) is int and self.below(3) == 0:
            return self.of([like + 1, like - 1, 2 * like, like // 2])
        plain = {bool: [False, True], int: NUMBERS, float: FLOATS, dict: [{}, {"a": 1}]}
        return copy.copy(self.of((plain | {str: [*TEXTS, *words]}).get(kind, [None])))

    def edit_tree(self, tree, words=()):
        """One change, in place, to nested dicts and lists. `words` are likely keys and strings."""
        while tree:
            key = self.of(tree) if isinstance(tree, dict) else self.below(len(tree))
            if not (isinstance(tree[key], dict | list) and self.below(8)):
                break
            tree = tree[key]
        action = self.below(8) if tree else 0
        if action > 2:
            tree[key] = self.value(tree[key], words)
        elif action == 2:
            del tree[key]
        elif isinstance(tree, dict):
            tree[self.of([*TEXTS, *words])] = self.value(self.of([0, 0.0, "", True]), words)
        else:
            tree.append(copy.deepcopy(tree[key]) if tree else self.value())

    def edit_bytes(self, data, reach=None):
        at = self.below(min(len(data), reach or len(data)))
        byte = self.below(256)
        new, removed = self.of([(1, 1), (1, 1), (4, 4), (8, 8), (1, 0), (0, 1), (0, len(data))])
        return data[:at] + bytes([byte]) * new + data[at + removed :]
