"""Noticing that ``pm.Data`` no longer holds what was compiled in."""

from collections.abc import Sequence

from pytensor.compile.sharedvalue import SharedVariable

from pymc_mhext.target.identity import data_digest


class DataWatch:
    """Shared variables, and the values that they held when it was made."""

    def __init__(self, variables: Sequence[SharedVariable]) -> None:
        self._variables = variables
        self._digests = [data_digest([variable]) for variable in variables]
        self._note_arrays()

    def __bool__(self) -> bool:
        return bool(self._variables)

    def changed(self) -> list[SharedVariable]:
        """The variables whose values differ, even by an edit in place."""
        now = (data_digest([variable]) for variable in self._variables)
        pairs = zip(self._variables, now, self._digests, strict=True)
        return [variable for variable, new, old in pairs if new != old]

    def glance(self) -> None:
        """Like ``require_unchanged``, but cheap enough for every draw: it misses edits in place."""
        for cell, array in self._arrays:
            if cell[0] is not array:
                return self.require_unchanged()
        return None

    def require_unchanged(self) -> None:
        """Raise if a chain that is under way has been left with old data."""
        if changed := self.changed():
            raise ValueError(
                f"The data {str(changed[0])!r} changed in the middle of a chain, whose density and "
                "tuning belong to the old values. Change data only between calls of pm.sample. To "
                "anneal, make one call for each temperature, and pass each call's last draws to "
                "the next as initvals."
            )
        self._note_arrays()

    def _note_arrays(self) -> None:
        # `set_value` puts a new array in the variable's cell.
        self._arrays = [(v.container.storage, v.container.storage[0]) for v in self._variables]
