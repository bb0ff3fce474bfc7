"""The names of the library that a pickle refers to."""

import pickletools
import zipfile


def pickled_names(file):
    """`module:attribute` for everything of blurr_mp that a file from `torch.save` imports. Nothing is unpickled."""
    with zipfile.ZipFile(file) as archive:
        (entry,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        data = archive.read(entry)
    names, pushed, memo = set(), [], []
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name == "GLOBAL":
            names.add(argument.replace(" ", ":"))
        elif opcode.name == "STACK_GLOBAL":  # Its two strings are the last things pushed.
            names.add(":".join(pushed[-2:]))
        if opcode.name in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
            memo.append(pushed[-1])
        elif opcode.name in ("BINGET", "LONG_BINGET"):
            pushed.append(memo[argument])
        elif opcode.name != "FRAME":
            pushed.append(argument)
    return {name for name in names if name.startswith("blurr_mp")}
