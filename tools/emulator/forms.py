"""The instruction forms that the emulator knows, and the PTX that replaces each."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

_NAN = "0x7fff7fff"
_KINDS = ("f16", "f8f6f4", "mxf4", "mxf8f6f4")  # in the order of state.cuh
_SHARED_OFFSET = 0xFFFFFF  # of a generic address, or one in a cluster


@dataclass(frozen=True)
class Timing:
    delayed: bool = False
    """Products wait for their commit, stores and loads for their wait, and TMA loads for a wait on their barrier."""
    prompt_loads: bool = False
    """Except loads from tensor memory. Many kernels never wait for them, and count on the register scoreboard."""


@dataclass
class Replacement:
    """The statements that stand for one instruction."""

    opcode: str
    operands: list[str]
    timing: Timing
    lines: list[str] = field(default_factory=list)
    at_next_wait: list[str] = field(default_factory=list)
    """Those that follow at the next `tcgen05.wait::ld`."""

    @property
    def is_pair(self) -> bool:
        return "cta_group::2" in self.opcode

    def register(self, kind: str = "b32") -> str:
        self.lines.append(f".reg .{kind} %emulator{len(self.lines)};")
        return f"%emulator{len(self.lines) - 1}"

    def word(self, operand: str | int, bits: int = 32) -> str:
        """A register with the value of an operand, which may be an address in brackets."""
        base, _, offset = (part.strip() for part in str(operand).strip("[]").partition("+"))
        result, is_cut = self.register(f"b{bits}"), bits == 32 and base.startswith("%")
        self.lines.append(f"{'cvt.u32.u32' if is_cut else f'mov.u{bits}'} {result}, {base};")
        if offset:
            self.lines.append(f"add.u{bits} {result}, {result}, {offset};")
        return result

    def shared(self, operand: str) -> str:
        result = self.word(operand)
        self.lines.append(f"and.b32 {result}, {result}, {_SHARED_OFFSET};")
        return result

    def truth(self, predicate: str) -> str:
        result = self.register()
        self.lines.append(f"selp.b32 {result}, 1, 0, {predicate};")
        return result

    def call(self, function: str, *arguments: str | int, result: str = "") -> None:
        words = [each if isinstance(each, str) else self.word(int(each)) for each in arguments]
        self.lines.append(f"call {result and f'({result}), '}emulator_{function}, ({', '.join(words)});")


def split(operands: str) -> list[str]:
    """At the commas outside brackets and braces."""
    return [each.strip() for each in re.findall(r"\s*(\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*)", operands)]


def _nothing(_: Replacement) -> None:
    """Barriers alone order global memory, and calls need the registers that setmaxnreg would give away."""


def _allocate(x: Replacement) -> None:
    x.call("allocate", x.shared(x.operands[0]), x.word(x.operands[1]), 1 + x.is_pair)


def _free(x: Replacement) -> None:
    x.call("free", *map(x.word, x.operands))


def _load(x: Replacement) -> None:
    registers, cells = split(x.operands[0][1:-1]), x.register("b64")
    if "16x256b" in x.opcode:
        x.call("fragment", x.word(x.operands[1]), len(registers), result=cells)
        places = [(i // 4 * 8 + i % 2, i // 2 % 2 * 8) for i in range(len(registers))]
    else:
        x.call("cells", x.word(x.operands[1]), len(registers), False, result=cells)
        places = [(i, 0) for i in range(len(registers))]
    for register, (column, lane) in zip(registers, places, strict=True):
        x.lines.append(f"ld.volatile.b32 {register}, [{cells}+{512 * column + 4 * lane}];")
    if x.timing.delayed and not x.timing.prompt_loads:
        x.at_next_wait, x.lines = x.lines, [f"mov.b32 {register}, {_NAN};" for register in registers]


def _store(x: Replacement) -> None:
    registers, cells = split(x.operands[1][1:-1]), x.register("b64")
    x.call("cells", x.word(x.operands[0]), len(registers), x.timing.delayed, result=cells)
    x.lines += [f"st.b32 [{cells}+{512 * i}], {register};" for i, register in enumerate(registers)]


def _multiply(x: Replacement) -> None:
    sums, a, b, shape, *rest = x.operands
    kind = next(i for i, name in enumerate(_KINDS) if f"kind::{name}" in x.opcode)
    scales = [rest.pop(0) if "block_scale" in x.opcode else "0" for _ in "ab"]
    masks = split(rest.pop(0)[1:-1]) if rest[0].startswith("{") else []
    accumulates, *scale = rest
    if scale not in ([], ["0"]):
        raise ValueError(f"{x.opcode} has the last operand {scale[0]}; the emulator takes no scale or column mask")
    for mask in dict.fromkeys(masks):
        x.call("require_every_lane", x.word(mask))
    is_held, wide_a = a.startswith("["), x.register("b64")
    x.lines.append(f"cvt.u64.u32 {wide_a}, {x.word(a)};" if is_held else f"mov.b64 {wide_a}, {a};")
    flags = kind, ".ws." in x.opcode, x.is_pair, is_held, x.truth(accumulates), x.timing.delayed
    x.call("multiply", wide_a, x.word(b, 64), *map(x.word, (sums, shape, *scales)), *flags)


def _commit(x: Replacement) -> None:
    ranks = x.register()
    x.lines.append(f"cvt.u32.u16 {ranks}, {x.operands[1] if x.is_pair else 1};")
    x.call("commit", x.shared(x.operands[0]), ranks)


def _sleep(x: Replacement) -> None:
    x.call("sleep")
    x.lines.append(f"{x.opcode} {x.operands[0]};")


def _copy(x: Replacement) -> None:
    if not x.timing.delayed:
        x.lines.append(f"{x.opcode} {', '.join(x.operands)};")
        return
    if ".tensor." in x.opcode:
        destination, box, barrier = x.operands[:3]
        source, coordinates = split(box[1:-1])
        numbers = split(coordinates[1:-1])
    else:
        destination, source, *numbers, barrier = x.operands[:4]
    rank, padded = len(numbers) * (".tensor." in x.opcode), map(x.word, [*numbers, *"0000"][:5])
    x.call("copy", x.word(source, 64), x.shared(destination), x.shared(barrier), rank, *padded)


def _poll(x: Replacement) -> None:
    passed, barrier, phase = x.operands[:3]
    x.lines.append(f"{x.opcode.replace('try_wait', 'test_wait')} {passed}, {barrier}, {phase};")
    x.call("polled", x.shared(barrier), x.word(phase), x.truth(passed), result=(has_ended := x.register()))
    x.lines.append(f"setp.ne.b32 {passed}, {has_ended}, 0;")


def _barrier(x: Replacement) -> None:
    number, count = map(x.word, [*x.operands, "0"][:2])
    x.call("before_barrier", number, count)
    x.lines.append(f"barrier.sync {', '.join(x.operands)};")
    x.call("after_barrier", number)


def _pairs(x: Replacement) -> None:
    results, *inputs = [(x.register(), x.register()) for _ in x.operands]
    for (low, high), operand in zip(inputs, x.operands[1:], strict=True):
        x.lines.append(f"mov.b64 {{{low}, {high}}}, {x.word(operand, 64)};")
    x.lines += [f"{x.opcode.removesuffix('x2')} {', '.join(half)};" for half in zip(results, *inputs, strict=True)]
    x.lines.append(f"mov.b64 {x.operands[0]}, {{{', '.join(results)}}};")


WAIT_FOR_LOADS = "tcgen05.wait::ld.sync.aligned"
FORMS: dict[str, Callable[[Replacement], None]] = {
    r"tcgen05.alloc.cta_group::[12].sync.aligned(.shared::cta)?.b32": _allocate,
    r"tcgen05.relinquish_alloc_permit.cta_group::[12].sync.aligned": lambda x: x.call("relinquish"),
    r"tcgen05.dealloc.cta_group::[12].sync.aligned.b32": _free,
    r"tcgen05.ld.sync.aligned.(32x32b|16x256b).x\d+.b32": _load,
    r"tcgen05.st.sync.aligned.32x32b.x\d+.b32": _store,
    WAIT_FOR_LOADS: _nothing,
    r"tcgen05.wait::st.sync.aligned": lambda x: x.call("land_stores", x.timing.delayed),
    r"tcgen05.mma(.ws)?.cta_group::1.kind::f16": _multiply,
    r"tcgen05.mma.cta_group::2.kind::f16": _multiply,
    r"tcgen05.mma.cta_group::1.kind::(f8f6f4|mxf4.block_scale.scale_vec::2X)": _multiply,
    r"tcgen05.mma.cta_group::[12].kind::mxf8f6f4.block_scale(.scale_vec::1X)?": _multiply,
    r"tcgen05.commit.cta_group::1.mbarrier::arrive::one(.shared::cluster)?.b64": _commit,
    r"tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64": _commit,
    r"nanosleep.u32": _sleep,
    r"tcgen05.fence::(before|after)_thread_sync": _nothing,
    r"setmaxnreg.(inc|dec).sync.aligned.u32": _nothing,
    r"cp.async.bulk(.tensor.\dd)?.shared::(cluster|cta).global(.tile)?"
    r".mbarrier::complete_tx::bytes(.L2::cache_hint)?": _copy,
    r"mbarrier.(try|test)_wait[\w.:]*parity[\w.:]*": _poll,
    r"barrier.cluster.(arrive|wait)[\w.]*": lambda x: x.lines.append(f"{x.opcode.removesuffix('.aligned')};"),
    r"bar(rier)?(.cta)?.sync(.aligned)?": _barrier,
    r"(add|sub|mul|fma)(.r[nzmp])?(.ftz)?.f32x2": _pairs,
}
# What must be among the forms. Any other instruction stays, and the assembler names it if Hopper lacks it.
WATCHED = (
    r"(?:tcgen05|clusterlaunchcontrol|setmaxnreg|nanosleep|mbarrier\.(?:try|test)_wait"
    r"|barrier\.cluster|bar(?:rier)?(?:\.cta)?\.(?:sync|arrive))[\w.:]*"
    r"|cp\.async\.bulk[\w.:]*\.shared::\w+\.global[\w.:]*|(?:add|sub|mul|fma)[\w.]*\.f32x2"
)


def replacement(opcode: str, operands: str, timing: Timing) -> Replacement:
    for form, write in FORMS.items():
        if re.fullmatch(form, opcode):
            write(result := Replacement(opcode, split(operands), timing))
            return result
    raise ValueError(f"{opcode} is not emulated; docs/internals/emulator.md lists the forms that are")
