"""The courier's PTX, interpreted: the stand-in driver only acts the kernel out."""

import itertools
import operator
import re

import pytest
from binding import ROOT
from rig import noise

THREADS = 32
SOURCE, TARGET = 0x10000, 0x20000
OPERATIONS = {
    **dict.fromkeys(["mov", "cvt"], lambda value: value),
    **{name: getattr(operator, name) for name in ["add", "sub", "neg", "xor"]},
    **{"and": operator.and_, "or": operator.or_, "min": min, "max": max},
    **{"shl": operator.lshift, "shr": operator.rshift},
}


def program():
    """What a thread does with an order, as (label, guard, opcode, operands)."""
    text = re.sub("//.*", "", (ROOT / "userlib/gpudio/src/cuda/courier.ptx").read_text())
    text = text[text.index("setp.eq.u64 zeros") : text.index("membar", text.index("ORDER_DONE:"))]
    lines = re.findall(r"(?:(\w+):\s*)?(?:@(\S+) )?([a-z][\w.]*) ([^;]*);", text)
    return [(label, guard, op.split("."), rest.split(", ")) for label, guard, op, rest in lines]


def run_thread(code, registers, source, target):
    def value(operand):
        if operand.startswith("!"):
            return not registers[operand[1:]]
        terms = operand.strip("[]").split(" + ")
        return sum(registers[term] if term in registers else int(term) for term in terms)

    labels = {line[0]: number for number, line in enumerate(code)} | {"ORDER_DONE": len(code)}
    number = 0
    while number < len(code):
        _, guard, (name, *kinds), (first, *others) = code[number]
        number += 1
        if guard and not value(guard):
            continue
        bits = int(kinds[-1][1:]) if kinds and kinds[-1] != "pred" else 1
        if name == "bra":
            number = labels[first]
        elif name == "ld":
            data = [source[value(others[0]) + byte] for byte in range(bits // 8)]
            registers[first] = int.from_bytes(data, "little")
        elif name == "st":
            target.update(enumerate(value(others[0]).to_bytes(bits // 8, "little"), value(first)))
        elif name == "setp":
            left, right, *also = map(value, others)
            registers[first] = getattr(operator, kinds[0])(left, right) and all(also)
        else:
            bits = int(kinds[0][1:]) if name == "cvt" else bits
            registers[first] = OPERATIONS[name](*map(value, others)) % (1 << bits)


@pytest.mark.parametrize("size", [1, 7, 8, 9, 15, 16, 23, 199, 4 * 8 * THREADS + 24])
def test_an_order_moves_its_bytes_and_reads_nothing_past_them(size):
    code = program()
    for skew, offset in itertools.product([None, *range(8)], range(8)):
        start = 0 if skew is None else SOURCE + skew
        # An allocation starts at a whole word, but may end anywhere.
        source = {} if skew is None else dict(enumerate(noise(skew + size), SOURCE))
        order = {"from": start, "to": TARGET + offset, "len": size, "step": 8 * THREADS}
        target = {}
        for lane in range(THREADS):
            run_thread(code, order | {"lane": lane}, source, target)
        expected = bytes(size) if skew is None else noise(skew + size)[skew:]
        assert target == dict(enumerate(expected, TARGET + offset))
