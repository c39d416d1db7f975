"""Asks the C compiler for the constants, sizes, offsets and prototypes of a cufile.h."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

CONSTANT = r"\bCU_?FILE(?:OP)?_[A-Z0-9_]+\b"


def compile_c(source, *flags):
    command = ["cc", "-x", "c", "-", *map(str, flags)]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def _own_text(header, flags):
    """The preprocessed header, without what it includes."""
    text = compile_c(f'#include "{header}"', "-E", *flags)
    parts = re.split(r'(?m)^# \d+ "([^"]*)".*\n', text)
    return "".join(
        body for name, body in zip(parts[1::2], parts[2::2], strict=True) if name == str(header)
    )


def _fields(tokens):
    """The paths of a struct's members; consumes tokens up to its closing brace."""
    paths, inner = [], []
    for token in tokens:
        if token == "{":
            inner = _fields(tokens)
        elif token == "}":
            return paths
        elif pointer := re.search(r"\(\s*\*\s*(\w+)\s*\)", token):
            paths.append(pointer[1])
        elif token.endswith(";"):
            names = re.findall(r"(\w+)\s*(?:\[[^]]*\])?\s*[,;]", token)
            paths += names + [f"{names[0]}.{path}" for path in inner]
            inner = []
    return paths


def describe(header, *flags):
    header = Path(header).resolve()
    text = _own_text(header, flags)
    macros = compile_c(f'#include "{header}"', "-E", "-dM", *flags)
    constants = set(re.findall(CONSTANT, text))
    constants |= set(re.findall(rf"#define ({CONSTANT}) [(\d]", macros))
    facts = {name: name for name in constants}
    for name in re.findall(r"typedef enum[^}]*}\s*(\w+)", text):
        facts[name] = f"sizeof({name})"
    for start in re.finditer(r"typedef struct \w+\s*{", text):
        tokens = iter(re.findall(r"[{}]|[^{};]+;?", text[start.end() :]))
        paths = _fields(tokens)
        name = next(tokens).strip(" \t\n;")
        facts[name] = f"sizeof({name})"
        for path in paths:
            facts[f"{name}.{path}"] = f"offsetof({name}, {path})"
            facts[f"{name}.{path}#size"] = f"sizeof((({name} *)0)->{path})"

    prints = "".join(f'printf("%ld\\n", (long)({value}));\n' for value in facts.values())
    includes = f'#include <stddef.h>\n#include <stdio.h>\n#include "{header}"\n'
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "layout")
        compile_c(f"{includes}int main(void) {{\n{prints}}}", "-o", program, *flags)
        values = subprocess.check_output([program]).split()
    return {
        "facts": dict(sorted(zip(facts, map(int, values), strict=True))),
        "prototypes": {
            match[1]: " ".join(match[0].split())
            for match in re.finditer(r"(?m)^\w+ ((?:cuFile|gpudio)\w+)\([^;{]*;", text)
        },
    }


if __name__ == "__main__":
    json.dump(describe(sys.argv[1]), sys.stdout, indent=1)
