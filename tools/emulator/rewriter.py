"""From a module's PTX for Blackwell to PTX for Hopper, with the runtime in front."""

import functools
import re
import subprocess
from pathlib import Path

from emulator.forms import WAIT_FOR_LOADS, WATCHED, Timing, replacement

_HEADER = re.compile(r"^\s*\.version\s+\S+\s+\.target\s+(\w+)[^\n]*\s+\.address_size\s+64", re.MULTILINE)
_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_PIECE = re.compile(
    rf"""(?P<entry>\.entry\b[^{{;]*\{{) | (?P<function>\.func\b) | "[^"\n]*"
    | (?:@(?P<guard>!?[%\w$]+)\s+)? (?<![\w.$%])
      (?: (?P<opcode>{WATCHED}) (?P<operands>[^;]*); | (?P<end>ret|exit)(?:\.uni)?\s*; | (?P<jump>bra|brx)\b )
    | (?<![\w.$%:]) (?P<label>[\w$]+):(?!:)""",
    re.VERBOSE,
)


@functools.cache
def _runtime(nvcc: Path) -> str:
    source = Path(__file__).parent / "runtime" / "runtime.cu"
    command = [str(nvcc), "-std=c++20", "-ptx", "-rdc=true", "-arch=compute_90a", str(source), "-o", "-"]
    ptx = subprocess.check_output(command, text=True)
    return re.sub(r"\.(visible|weak)\s+", "", ptx).replace("$str", "$emulator_str")


def _block(guard: str | None, lines: list[str]) -> str:
    """A guard does not split a warp, so the threads that skip wait for those that do not."""
    if guard:
        opposite = guard[1:] if guard.startswith("!") else f"!{guard}"
        before = [".reg .b32 %together;", "activemask.b32 %together;", f"@{opposite} bra emulator_skip;"]
        lines = [*before, *lines, "emulator_skip:", "bar.warp.sync %together;"]
    return "\n\t".join(["{", *lines, "}"])


class _Walk:
    """Replaces the pieces of a module, in order."""

    def __init__(self, timing: Timing) -> None:
        self.timing, self.is_in_entry = timing, False
        self.loads: list[str] = []  # those that a branch parts from their wait never arrive

    def __call__(self, piece: re.Match[str]) -> str:
        if piece["opcode"]:
            return self._instruction(piece["guard"], piece["opcode"], piece["operands"])
        if piece["entry"] or piece["function"]:
            self.is_in_entry = bool(piece["entry"])
        if piece["jump"] or piece["label"] or piece["end"]:
            self.loads = []
        if piece["end"] == "exit" or (piece["end"] and self.is_in_entry):
            return _block(piece["guard"], ["call emulator_leave, ();", "exit;"])
        return piece[0] + ("\n\tcall emulator_enter, ();" if piece["entry"] else "")

    def _instruction(self, guard: str | None, opcode: str, operands: str) -> str:
        new = replacement(opcode, operands, self.timing)
        if new.at_next_wait:
            self.loads.append(_block(guard, new.at_next_wait))
        elif opcode == WAIT_FOR_LOADS:
            new.lines, self.loads = self.loads, []
        return _block(guard, new.lines)


def rewrite(ptx: str, timing: Timing, nvcc: Path) -> str:
    """A module without tcgen05 only gets the new target."""
    ptx = _COMMENT.sub(lambda found: found[1] or "", ptx)
    header = _HEADER.search(ptx)
    if not header or not re.fullmatch(r"sm_10[03][af]?", header[1]):
        raise ValueError(f"the target is {header[1] if header else 'missing'}; it takes PTX for sm_100a or sm_103a")
    if "tcgen05." not in ptx:
        return ptx.replace(header[0], header[0].replace(header[1], "sm_90a"))
    body = _PIECE.sub(_Walk(timing), ptx[header.end() :])
    return _runtime(nvcc) + body
