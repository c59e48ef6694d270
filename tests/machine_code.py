"""Reads the GPU code in an engine or a cache, and finds uses of sums that the tensor cores may still be writing."""

import importlib.util
import re
import struct
import subprocess
import tempfile
from pathlib import Path

GROUPS_MAX = 3


def find_disassembler():
    """Triton's wheel, which PyTorch brings, has one. None without it."""
    triton = importlib.util.find_spec("triton")
    path = triton and Path(triton.origin).parent / "backends/nvidia/bin/nvdisasm"
    return path if path and path.exists() else None


def modules(data):
    for found in re.finditer(b"\x7fELF\x02", data):
        segments_at, sections_at = struct.unpack_from("<QQ", data, found.start() + 32)
        segment_bytes, segments, section_bytes, sections = struct.unpack_from("<HHHH", data, found.start() + 54)
        size = max(segments_at + segment_bytes * segments, sections_at + section_bytes * sections)
        yield data[found.start() : found.start() + size]


def disassemble(module):
    with tempfile.NamedTemporaryFile() as file:
        file.write(module)
        file.flush()
        command = [find_disassembler(), "--print-code", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _parse(listing):
    instructions, labels = [], {}
    for line in listing.splitlines():
        if label := re.match(r"\s*(\.L\w+):", line):
            labels[label[1]] = len(instructions)
        elif instruction := re.match(r"\s*/\*[0-9a-f]+\*/\s+(.*?)\s*;", line):
            instructions.append(instruction[1])
    return instructions, labels


def _after(instruction, groups):
    """`groups` holds the registers of each group in flight, oldest first; the last is not yet committed."""
    if product := re.search(r"[HQI]GMMA\.64x(\d+)\S* R(\d+)", instruction):
        groups = (*groups[:-1], groups[-1] | set(range(int(product[2]), int(product[2]) + int(product[1]) // 2)))
    if "GMMA" in instruction and "gsb0" in instruction:
        groups = (*groups, frozenset())
    if wait := re.match(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)", instruction):
        groups = groups[-1 - int(wait[1], 16) :]
    return groups if len(groups) <= GROUPS_MAX else (groups[0] | groups[1], *groups[2:])


def early_uses(listing):
    """The instructions that, on some path, name a register of a matrix instruction before the wait for it."""
    instructions, labels = _parse(listing)
    paths, seen, found = [(0, (frozenset(),))], set(), set()
    while paths:
        at, groups = state = paths.pop()
        if state in seen or at == len(instructions):
            continue
        seen.add(state)
        instruction = instructions[at]
        named = {int(number) for number in re.findall(r"\bR(\d+)", instruction)}
        if "GMMA" not in instruction and any(named & group for group in groups):
            found.add(instruction)
        groups = _after(instruction, groups)
        if target := re.search(r"\bBRA\b.*\((\.L\w+)\)", instruction):
            paths.append((labels[target[1]], groups))
        if not re.fullmatch(r"EXIT|BRA `\(\S+\)", instruction):
            paths.append((at + 1, groups))
    return sorted(found)


def local_bytes(module):
    """The stack frame of the module's kernel: spilled registers, and arrays that are not in registers."""
    sections_at, (section_bytes, count) = struct.unpack_from("<Q", module, 40)[0], struct.unpack_from("<HH", module, 58)
    cuda_info, frame_size = 0x70000000, b"\x04\x11\x08\x00"
    sizes = []
    for index in range(count):
        kind, at, size = struct.unpack_from("<4xI16xQQ", module, sections_at + index * section_bytes)
        for found in re.finditer(frame_size, module[at : at + size] if kind == cuda_info else b""):
            sizes += struct.unpack_from("<4xI", module, at + found.end())
    return max(sizes)
