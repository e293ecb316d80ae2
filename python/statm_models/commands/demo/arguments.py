"""The demo's checks of its arguments. They need no torch, so a refusal comes at once."""

from pathlib import Path


def check_arguments(clip: Path | None, out: Path, slots: int | None) -> None:
    """Fail now, and not after training. A file that is at `out` stays as it is."""
    if slots is not None and clip is None:
        raise ValueError("--slots is for a CLIP; the built-in scenes have one slot per box")
    if out.suffix.lower() != ".gif":
        raise ValueError(f"{out}: --out must end in .gif")
    if clip is not None and clip.exists():
        if out.exists() and out.samefile(clip):
            raise ValueError(f"{out}: is the clip itself; choose another --out")
        if clip.is_dir() and out.parent.exists() and out.parent.samefile(clip):
            raise ValueError(f"{out}: would be among the clip's frames; choose an --out in another folder")
    existed = out.exists() or out.is_symlink()
    out.open("ab").close()
    if not existed:
        out.unlink()
