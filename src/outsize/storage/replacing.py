"""Moving a finished file or folder to its path, in a way that can be undone."""

import errno
import os
import secrets
from pathlib import Path

from outsize.system.files import patiently, rename, sync_path


class Move:
    """The move of ``draft``, which lies in a temporary folder, to ``target``.

    What it replaces ends up in that folder. `keep` and `undo` go by what they find on the disk, so they are
    right wherever `make` was interrupted, and may be called again if they are interrupted themselves.
    """

    def __init__(self, draft: Path, target: Path, *, overwrite: bool) -> None:
        self.draft, self.target = draft, target
        self._new = draft.stat()
        self._replaces = overwrite and target.exists()
        self._has_begun = self._is_undoing = False
        self._link = draft.with_name(f"old{secrets.token_hex(4)}")
        # A crash may leave the only copy here, so this name is never swept.
        self._aside = target.with_name(f"{target.name[:200]}.replaced-{secrets.token_hex(4)}")

    def make(self, *, is_last: bool = True) -> None:
        """Move the draft. Unless this ``is_last`` of a call's moves, the old file is kept at any cost."""
        draft, target = self.draft, self.target
        self._has_begun = True
        if not self._replaces:
            if not rename(draft, target, swap=False):
                if target.exists():
                    raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
                patiently(draft.rename, target)
        elif draft.is_file() and target.is_file() and (self._link_old() or is_last):
            patiently(draft.replace, target)
        elif not rename(draft, target, swap=True):
            patiently(target.rename, self._aside)
            patiently(draft.rename, target)
        sync_path(target.parent)

    def _link_old(self) -> bool:
        try:
            os.link(self.target, self._link)
        except OSError:  # the file system has no hard links, or the file is someone else's
            return False
        return True

    def keep(self) -> None:
        if self._aside.exists():
            patiently(self._aside.rename, self.draft)

    def is_final(self) -> bool:
        """Return True if the move has replaced a file of which no copy could be kept."""
        is_kept = any(path.exists() for path in (self.draft, self._link, self._aside))
        return self._replaces and self._has_begun and not (self._is_undoing or is_kept)

    def undo(self) -> None:
        draft, target = self.draft, self.target
        self._is_undoing = True
        if not (self._has_begun and draft.parent.exists()):
            return
        if draft.exists():
            if not os.path.samestat(draft.stat(), self._new):  # the two were swapped
                rename(draft, target, swap=True)
        elif self._link.exists():
            patiently(self._link.replace, target)
        elif self._aside.exists() or not self._replaces:
            patiently(target.rename, draft)
        if self._aside.exists():
            patiently(self._aside.rename, target)
