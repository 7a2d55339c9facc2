"""A scripted scheduler whose fake replicas keep adapter records, and read fake files."""

import asyncio
from collections import defaultdict
from dataclasses import replace

from octavo_core.pb import internal_pb2 as pb
from octavo_core.protocol import codec
from octavo_core.protocol.adapters import AdapterFault, AdapterReply, AdapterSpec, ReplicaAdapters
from tests.router.scripted import ScriptedScheduler, spec

FILES = {"/a": "digest-a", "/b": "digest-b"}


def with_slots(replica_id, max_loras=2, **more):
    return replace(spec(replica_id, **more), max_loras=max_loras)


class AdapterScheduler(ScriptedScheduler):
    def __init__(self, *replicas, **more):
        super().__init__(*replicas, **more)
        # Each by replica id. A file is its digest, or the fault of reading it.
        self.files = defaultdict(lambda: dict(FILES))
        self.records = defaultdict(dict)
        self.retired = defaultdict(set)  # digests that are held without a name
        self.changes = []  # (replica id, names)
        self.reads = 0
        self.answering = asyncio.Event()
        self.answering.set()

    def start_with(self, replica_id, **digests):
        """As under --lora-modules."""
        for name, digest in digests.items():
            self.records[replica_id][name] = AdapterSpec(name=name, path=f"/{name}", digest=digest)

    def served(self, replica_id):
        return {name: r.digest for name, r in self.records[replica_id].items() if r.is_served}

    def announce(self, *replicas):
        self.replicas = replicas
        listed = pb.ReplicaList(replicas=map(codec.encode_replica, replicas))
        reports = [self._report(each.id) for each in replicas]
        loads = pb.Loads(loads=map(self._load, replicas))
        self._outbox.put_nowait(pb.ToRouter(replica_list=listed, adapters=reports, loads=loads))

    def report(self, replica_id):
        self._outbox.put_nowait(pb.ToRouter(adapters=[self._report(replica_id)]))

    async def ReadAdapter(self, read, context):
        self.reads += 1
        await self.answering.wait()
        found = self.files[read.replica_id].get(read.path, AdapterFault.NOT_FOUND)
        if isinstance(found, AdapterFault):
            reply = AdapterReply(fault=found, error=f"{read.path} is {found}.")
        else:
            reply = AdapterReply(spec=AdapterSpec(name=read.name, path=read.path, digest=found))
        return codec.encode_adapter_reply(reply)

    async def ChangeAdapters(self, message, context):
        change = codec.decode_adapter_change(message)
        records, files = self.records[change.replica_id], self.files[change.replica_id]
        self.changes.append((change.replica_id, [each.name for each in change.specs]))
        for record in change.specs:
            own = records.get(record.name)
            if own is None or record.supersedes(own) or (own.error and not own.supersedes(record)):
                is_sound = not record.digest or files.get(record.path) == record.digest
                error = "" if is_sound else f"{record.path} is not what it was"
                records[record.name] = replace(record, error=error)
        self.report(change.replica_id)
        return pb.AdapterReply()

    def _report(self, replica_id):
        held = frozenset(self.served(replica_id).values()) | self.retired[replica_id]
        specs = tuple(self.records[replica_id].values())
        return codec.encode_adapters(ReplicaAdapters(replica_id=replica_id, specs=specs, held=held))


def adapter_scheduler(count):
    return AdapterScheduler(*(with_slots(f"r{i}") for i in range(count)))


async def load(router, name, path, base="", **options):
    return await router.dispatcher.adapter_loader.load(name, path, base, caller="test", **options)


async def unload(router, name):
    await router.dispatcher.adapter_loader.unload(name, caller="test")


def listed(router):
    return {
        each.name: (each.adapter.digest, each.replicas) for each in router.dispatcher.adapters()
    }
