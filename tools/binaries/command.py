"""Compile every variant of every kernel for each card, and look for spills and slow instructions. It needs no card."""

import argparse

from ..host import ToolError

ARCHITECTURES = (80, 86, 89, 90, 100, 120, 121)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cards", type=int, nargs="+", choices=(*ARCHITECTURES, 103), default=ARCHITECTURES, help="as in sm_86"
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="just the variants that have this in their names")
    parser.add_argument("--heaviest", action="store_true", help="just each kernel's heaviest variant")


def run(options: argparse.Namespace) -> int:
    from ...kernels import advice, backend  # these load torch, which other commands must not
    from .compiler import launched_kernels
    from .review import card_of, review
    from .variants import variants

    if backend.triton is None or backend.INTERPRETED:
        raise ToolError("This needs Triton, and TRITON_INTERPRET unset.")
    reviewed, failed, unseen = 0, 0, launched_kernels()
    for gpu in map(card_of, options.cards):
        for variant in variants(gpu):
            if options.only not in variant.name or (options.heaviest and not variant.heaviest):
                continue
            try:
                kernel, loop, faults = review(variant, gpu)
            except Exception as error:
                kernel, loop, faults = "", 0, [advice.cause(error)]
            verdict = f"FAULT: {'; '.join(faults)}" if faults else f"{loop} instructions in its inner loop"
            print(f"sm_{gpu.architecture} {variant.name}: {verdict}", flush=True)
            reviewed, failed = reviewed + 1, failed + bool(faults)
            unseen.discard(kernel)
    if not reviewed:
        raise ToolError(f"No variant has {options.only!r} in its name.")
    print(f"Triton {backend.triton.__version__}: {failed} of {reviewed} binaries have faults.")
    if unseen and not options.only and 90 in options.cards:  # Hopper alone has them all
        raise ToolError(f"No variant in tools/binaries/variants.py built {', '.join(sorted(unseen))}.")
    return int(failed > 0)
