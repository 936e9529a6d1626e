"""`--warm`: children whose slowest imports were done before their attempt began.

`standbys` is the launcher's side, and `../hook/` has the side that runs in the children.
`room` says whether they fit in memory.
"""

from dataclasses import dataclass

from ...options import flag, listed, switch
from ...plumbing import quoted


def _parse_modules(texts: list[str]) -> tuple[str, ...]:
    names = listed(texts)
    for name in names:
        if name.endswith(".py") or not all(map(str.isidentifier, name.split("."))):
            raise ValueError(
                f"give a name as `import` does, such as torch._dynamo, not {quoted(name)}"
            )
    return tuple(dict.fromkeys(names))


@dataclass(frozen=True, kw_only=True)
class WarmOptions:
    warm: bool = switch("Import PyTorch and the like ahead of time, for a quick restart.")
    preload: tuple[str, ...] = flag(
        (),
        _parse_modules,
        "MODULE",
        "Import this ahead of time too, and for the first start. It implies --warm, and may be "
        "repeated or have commas. A C extension that opens the GPU is found, and left out, only "
        "after its import.",
        repeated=True,
    )

    @property
    def is_on(self) -> bool:
        return self.warm or bool(self.preload)
