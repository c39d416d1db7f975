"""The copy kernel's PTX, interpreted. The stand-in driver only acts the kernel out."""

import functools
import itertools
import operator
import re

import pytest
from binding import ROOT
from rig import noise

THREADS = 32
SLOT, SHARED, SOURCE, TARGET = 0x1000, 0x2000, 0x10000, 0x20000
POSTED, TO, FROM, LEN, FINISHED = (SLOT + 8 * field for field in range(5))
OPERATIONS = {
    **dict.fromkeys(["mov", "cvt"], lambda value: value),
    **{name: getattr(operator, name) for name in ["add", "sub", "mul", "neg", "xor"]},
    **{"and": operator.and_, "or": operator.or_, "min": min, "max": max},
    **{"shl": operator.lshift, "shr": operator.rshift},
    "selp": lambda first, second, condition: first if condition else second,
}


@functools.cache
def parse():
    """The instructions as (guard, opcode, operands), and the values of all labels and variables."""
    text = re.sub("//.*", "", (ROOT / "userlib/gpudio/src/cuda/copy_kernel.ptx").read_text())
    shared = re.findall(r"\.shared .* (\w+);", text)
    names, code = {name: SHARED + 8 * index for index, name in enumerate(shared)}, []
    lines = re.findall(r"^(\S+):|^\t(?:@(\S+) )?([a-z][\w.]*)\s*([^;]*);", text, re.MULTILINE)
    for label, guard, opcode, operands in lines:
        if label:
            names[label] = len(code)
        else:
            code.append((guard, opcode.split("."), operands.split(", ")))
    return code, names


def store(memory, address, value, size):
    memory.update(enumerate((value % (1 << 8 * size)).to_bytes(size, "little"), address))


def thread(code, registers, memory):
    """Runs one thread. It yields at each barrier, and after each store to its command slot."""

    def value(operand):
        terms = operand.strip("[]").split("+")
        return sum(registers[term] if term in registers else int(term) for term in terms)

    number = 0
    while True:
        guard, (name, *kinds), (first, *others) = code[number]
        number += 1
        if guard and bool(value(guard.lstrip("!"))) == guard.startswith("!"):
            continue
        widths = [int(kind[1:]) for kind in kinds if re.fullmatch(r"[bsu]\d+", kind)] or [1]
        bits = widths[0] * (2 if "wide" in kinds else 1)
        if name == "ret":
            return
        if name == "bar":
            yield "barrier"
        elif name == "bra":
            number = value(first)
        elif name == "ld" and "param" in kinds:
            registers[first] = SLOT
        elif name == "ld":
            data = [memory[value(others[0]) + byte] for byte in range(bits // 8)]
            registers[first] = int.from_bytes(data, "little")
        elif name == "st":
            store(memory, value(first), value(others[0]), bits // 8)
            if value(first) == FINISHED:
                yield value(others[0])
        elif name == "setp":
            assert kinds[0] in ("eq", "ne") or kinds[1].startswith("u"), "signs are not modelled"
            registers[first] = getattr(operator, kinds[0])(*map(value, others))
        elif name != "membar":
            registers[first] = OPERATIONS[name](*map(value, others)) % (1 << bits)


def run_block(memory, command):
    """Acts as the host: posts a command, then one to exit. Returns memory as the first left it."""
    code, names = parse()
    names = names | {"%ntid.x": THREADS, "%ctaid.x": 0}
    threads = [thread(code, names | {"%tid.x": index}, memory) for index in range(THREADS)]
    commands, seen = {1: command, 2: (0, 0, 0)}, {}
    while threads:
        for one in list(threads):
            while (event := next(one, None)) not in ("barrier", None):
                seen[event] = dict(memory)
                for field, number in zip([TO, FROM, LEN], commands.get(event, ()), strict=False):
                    store(memory, field, number, 8)
                store(memory, POSTED, event + 1, 4)
            if event is None:
                threads.remove(one)
    assert list(seen) == [1, 2, 3]
    return seen[2]


@pytest.mark.parametrize("size", [1, 7, 8, 9, 15, 16, 23, 199, 4 * 8 * THREADS + 24])
def test_a_command_moves_its_bytes_and_reads_nothing_past_them(size):
    for skew, offset in itertools.product([None, *range(8)], range(8)):
        # An allocation starts at a whole word, but may end anywhere.
        memory = {} if skew is None else dict(enumerate(noise(skew + size), SOURCE))
        start = 0 if skew is None else SOURCE + skew
        memory = run_block(memory, (TARGET + offset, start, size))
        written = {address: byte for address, byte in memory.items() if address >= TARGET}
        expected = bytes(size) if skew is None else noise(skew + size)[skew:]
        assert written == dict(enumerate(expected, TARGET + offset))
