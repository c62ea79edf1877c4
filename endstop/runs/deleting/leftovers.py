"""What a deletion leaves of a run's text in places that aren't the run's own: schedules, and the databases' files."""

from collections.abc import Mapping, Sequence

from temporalio.client import Client

from endstop.exceptions import EndstopError
from endstop.runs.deleting.members import Member
from endstop.runs.deleting.stored_files import SCHEDULE, name_some
from endstop.runs.reading.reader import Reader
from endstop.runs.starting import schedules
from endstop.server import scrubbing
from endstop.server.connection import local_folder

NOT_SCRUBBED = "The database's file was busy, so its unused space may hold some of the text until the next deletion."
IN_LOCAL_SERVER = "The local server's log and unused space may hold some of the text until `endstop server stop`."
SCHEDULES = "These schedules keep their input, and go on starting runs until they are deleted"


async def in_schedules(client: Client, members: Sequence[Member], labels: Mapping[str, str]) -> list[str]:
    """Return sentences on the schedules that started these runs, and on any others that have these `labels`."""
    candidates = {member.at.description.typed_search_attributes.get(SCHEDULE) for member in members}
    found, remains = [], []
    try:
        candidates |= {id async for id in schedules.listed_ids(client)} if labels else set()
    except EndstopError as error:
        remains.append(f"A schedule with these labels may be left, since schedules can't be listed. {error}")
    for id in sorted(filter(None, candidates)):
        try:
            if (entry := await schedules.find(client, id)) and labels.items() <= entry.labels.items():
                found.append(id)
        except EndstopError as error:
            remains.append(f"The schedule {id!r} can't be read, and may keep the same input. {error}")
    return [f"{SCHEDULES}: {name_some(found)}.", *remains] if found else remains


async def in_files(reader: Reader) -> list[str]:
    """Clear the databases' files of deleted text as far as that can be done now, and return sentences on the rest."""
    remains = [NOT_SCRUBBED] if reader.database and not await reader.database.scrub() else []
    if folder := local_folder(reader.client):
        scrubbing.ask_for(folder)
        remains.append(IN_LOCAL_SERVER)
    return remains
