"""Finds what an older listing of the API, in the form of docs/api.txt, promises and a newer one does not."""

import re
from collections.abc import Iterator

OPEN_MARK = "#[non_exhaustive] "
PRIVATE_FIELDS = "/* private fields */"
TYPE = re.compile(r"(?:#\[[^]]*\] )*pub (?:enum|struct) (\w+)([^{(;]*)")
NAME = re.compile(r"\b(?:const|static|fn|type|trait|enum|struct|union) (\w+)")


def broken_promises(old: str, new: str) -> list[str]:
    return sorted(set(promises(old)) - set(promises(new)))


def promises(listing: str) -> Iterator[str]:
    """Each thing that a program may rely on. A compatible change only adds to these."""
    owner = ""
    for line in filter(str.strip, listing.splitlines()):
        if not line.startswith(" "):
            owner = name[1] if (name := NAME.search(line)) else line
            yield from declaration(line)
        # The other indented lines repeat the variants of the declaration.
        elif re.match(r" +(impl|pub|type|const|unsafe)\b", line):
            yield f"{owner}: {signature(line)}"


def declaration(line: str) -> Iterator[str]:
    head = TYPE.match(line)
    if not head:
        yield signature(line)
        return
    name, body = head[1], line[head.end() :]
    yield head[0].replace(OPEN_MARK, "").strip()
    is_open = OPEN_MARK in head[0]
    if "pub struct " in head[0]:
        yield from fields(name, body, is_open)
        return
    names = []
    for variant in parts(body):
        plain = variant.removeprefix(OPEN_MARK)
        names.append(re.split(r"[ ({]", plain)[0])
        path = f"{name}::{names[-1]}"
        yield path
        yield from fields(path, plain.removeprefix(names[-1]).strip(), plain != variant)
    if not is_open:
        yield f"{name} has only the variants {', '.join(sorted(names))}"


def fields(path: str, body: str, is_open: bool) -> Iterator[str]:
    """`body` has the fields of a struct or a variant, with their brackets."""
    body = body.removesuffix(";")
    if not body.startswith(("{", "(")):
        if body or not is_open:
            yield f"{path} {body or 'has no fields'}"
        return
    found = parts(body)
    if body.startswith("("):
        found = [part if part == PRIVATE_FIELDS else f"{index}: {part}" for index, part in enumerate(found)]
    public = sorted(part for part in found if part != PRIVATE_FIELDS)
    yield from (f"{path} has the field {field}" for field in public)
    if not is_open and len(public) == len(found):
        yield f"{path} has only the fields {'; '.join(public)}"


def parts(body: str) -> list[str]:
    """Splits what is inside the outer brackets at its own commas."""
    found, depth = [""], 0
    for token in re.findall(r"->|.", body[1:-1]):
        depth += (token in ("(", "[", "{", "<")) - (token in (")", "]", "}", ">"))
        if token == "," and depth == 0:
            found.append("")
        else:
            found[-1] += token
    return [part.strip() for part in found if part.strip()]


def signature(line: str) -> str:
    """Leaves out what no caller can see: the names of parameters, and where rustdoc broke a long line."""
    line = line.strip().replace("( ", "(").replace(", )", ")")
    if not (function := re.match(r"(.*?\bfn [^(]*)(\(.*?)( where .*)?$", line)):
        return line
    return function[1] + re.sub(r"(\(|, )\w+: ", r"\1", function[2]) + (function[3] or "")
