"""The packages that the tests need on Windows. pip cannot find them for another system than its own."""

from importlib import metadata

from packaging.requirements import Requirement

WINDOWS = {
    "os_name": "nt",
    "sys_platform": "win32",
    "platform_system": "Windows",
    "platform_machine": "AMD64",
    "python_version": "3.12",
    "python_full_version": "3.12.0",
}


def needs(requirement: Requirement) -> list[Requirement]:
    try:
        listed = map(Requirement, metadata.requires(requirement.name) or ())
    except metadata.PackageNotFoundError:  # it is for Windows alone
        return []
    systems = [WINDOWS | {"extra": extra} for extra in ("", *requirement.extras)]
    return [need for need in listed if not need.marker or any(map(need.marker.evaluate, systems))]


waiting = [Requirement("rollcast[test]")]
found = set()
while waiting:
    if (requirement := waiting.pop()) not in found:
        found.add(requirement)
        waiting += needs(requirement)
print(*sorted({requirement.name for requirement in found} - {"rollcast"}), sep="\n")
