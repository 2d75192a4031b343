"""`Admin.pause` and `resume`."""

from aioutbox._admin import decoding
from aioutbox._admin.calls import Calls
from aioutbox._admin.filters import Selection
from aioutbox._admin.wording import resume_command, scope_of
from aioutbox._errors import ConfigurationError
from aioutbox._options import flag


class PauseCalls(Calls):
    async def pause(
        self,
        topic: str | None = None,
        *,
        tenant: str | None = None,
        subscription: str | None = None,
        force: bool = False,
    ) -> bool:
        """Stop every relay from starting on the records that match all the names given.

        Writes go on, and records that a relay has already fetched still go out. Return False if the
        same pause was already in force.

        Args:
            topic: The topic's exact name.
            tenant: Pause only this tenant's records.
            subscription: Pause only the deliveries to this subscription.
            force: A pause with a mistyped name would stop nothing. So a pattern, or an unknown name
                that is much like one in use, is refused unless this is True.
        """
        with self._connected():
            scope = await self._names.scope("pause", topic, tenant, subscription)
            if not flag("force", force):
                if await self._store.read("is_paused", *scope):
                    return False
                scope = await self._names.as_meant_to_pause(scope)
            return await self._store.set_paused(*scope, True)

    async def resume(
        self,
        topic: str | None = None,
        *,
        tenant: str | None = None,
        subscription: str | None = None,
    ) -> bool:
        """End the pause that has the same `topic`, `tenant` and `subscription`.

        Return False if there is none. If a wider or narrower pause is in force instead, raise a
        `ConfigurationError` that names it.
        """
        with self._connected():
            scope = await self._names.scope("resume", topic, tenant, subscription)
            for spelling in dict.fromkeys((scope, scope.trimmed())):
                if await self._store.set_paused(*spelling, False):
                    return True
            if found := await self._store.read("overlapping_pause", *scope.trimmed()):
                other = decoding.pause(found)
                raise ConfigurationError(
                    f"There is no such pause, but there is one of {scope_of(other)}. To end that, "
                    f"give exactly its names: {resume_command(self.schema, other)}."
                )
        return False

    async def has_seen(self, *, topic: str | None = None, tenant: str | None = None) -> bool:
        """Say whether these names are in use, for example before you pause them.

        A `topic` is in use if a waiting or recent record has it, and a `tenant` if any record has
        it.
        """
        Selection.of({"topic": topic, "tenant": tenant})
        with self._connected():
            given = {"topic": topic, "tenant": tenant}.items()
            return all([await self._names.has_seen(field, name) for field, name in given if name])
