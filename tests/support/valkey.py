"""Real Valkey and Redis servers on loopback. `make valkey` installs them."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import valkey

_INSTALLED = Path(__file__).parents[2] / ".venv" / "servers" / "bin"
SLOTS = 16384


def _program(name):
    if found := shutil.which(name, path=f"{_INSTALLED}{os.pathsep}{os.environ['PATH']}"):
        return found
    raise FileNotFoundError(f"There is no {name}. `make valkey` installs it.")


def free_port():
    """Below the ephemeral range, or a connection could take it while its server is down."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port := 10000 + int.from_bytes(os.urandom(2)) % 20000))
            return port


def wait_for(condition, timeout_s=30):
    deadline_s = time.monotonic() + timeout_s
    while True:
        with suppress(valkey.ConnectionError, valkey.TimeoutError):
            if condition():
                return
        assert time.monotonic() < deadline_s, "the server did not get there in time"
        time.sleep(0.01)


class Valkey:
    """Options are the server's own, with _ for -. Calling it runs a command."""

    def __init__(self, directory, program="valkey-server", bind="127.0.0.1", **options):
        self.port, self.process, self._directory = free_port(), None, directory
        self.url = f"valkey://{bind}:{self.port}"
        options = {"port": self.port, "bind": bind, "save": "", "logfile": "log", **options}
        self._command = [_program(program)]
        for name, value in options.items():
            self._command += [f"--{name.replace('_', '-')}", *(str(value).split(" ") if value != "" else [""])]
        self.client = valkey.Valkey(bind, self.port, password=options.get("requirepass"), socket_timeout=10)
        self.client.response_callbacks = {}

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.kill()
        self.client.close()

    def __call__(self, *command):
        return self.client.execute_command(*command)

    def start(self):
        self._directory.mkdir(parents=True, exist_ok=True)
        self.process = subprocess.Popen(self._command, cwd=self._directory, stdout=subprocess.DEVNULL)
        wait_for(lambda: self.process.poll() is not None or self("PING"))
        assert self.process.poll() is None, (self._directory / "log").read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextmanager
    def hung(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def info(self, *command):
        lines = self(*command).decode().splitlines()
        return dict(line.split(":", 1) for line in lines if ":" in line)

    def pieces(self):
        return sorted(self("KEYS", "*}:*"))

    def heads(self):
        return sorted(self("KEYS", "*}"))

    def holds(self, needle):
        """Whether any value has these bytes in it."""
        return any(needle in self("GET", name) for name in self.pieces() + self.heads())


class Proxy:
    """A stable address on loopback, for a server that is slow or is replaced."""

    def __init__(self, server):
        self.port, self.delay_s, self._pumps = server.port, 0, set()
        self.cut_after = None
        """The next request with these bytes in it is run, and its connection is closed in place of the reply."""
        self._to_cut = set()

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"valkey://127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *exception):
        self._listener.close()
        for pump in self._pumps:
            pump.cancel()
        await asyncio.gather(*self._pumps, return_exceptions=True)

    async def _serve(self, from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self.port)
        for ends in (from_client, to_server, False), (from_server, to_client, True):
            self._pumps.add(asyncio.create_task(self._pump(*ends, to_client)))

    async def _pump(self, reader, writer, is_reply, to_client):
        with closing(writer), suppress(OSError):
            while data := await reader.read(1 << 20):
                if is_reply and to_client in self._to_cut:
                    return
                if not is_reply and self.cut_after and self.cut_after in data:
                    self.cut_after = None
                    self._to_cut.add(to_client)
                await asyncio.sleep(self.delay_s * is_reply)
                writer.write(data)


class Cluster:
    """Three primaries, with a replica each or none."""

    def __init__(self, directory, *, replicas=True, host="127.0.0.1", **options):
        options |= {"cluster_enabled": "yes", "cluster_node_timeout": 1500, "repl_diskless_sync_delay": 0}
        options |= {"bind": host, "cluster_announce_ip": host}
        self.host, self._bus_ports = host, [free_port() for _ in range(6 if replicas else 3)]
        self.nodes = [
            Valkey(directory / str(number), cluster_port=port, **options) for number, port in enumerate(self._bus_ports)
        ]
        self.url = "valkey://" + ",".join(f"{host}:{node.port}" for node in self.nodes[:3])
        self._stack = ExitStack()

    def __enter__(self):
        with ExitStack() as stack:
            for node in self.nodes:
                stack.enter_context(node)
            self._form()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    @property
    def running(self):
        return [node for node in self.nodes if node.process.poll() is None]

    @property
    def primaries(self):
        return [node for node in self.running if node("ROLE")[0] == b"master"]

    def is_whole(self):
        return len(self.primaries) == 3 and all(
            node.info("CLUSTER", "INFO")["cluster_state"] == "ok" for node in self.running
        )

    def owner(self, name):
        slot = self.running[0]("CLUSTER", "KEYSLOT", name)
        return next(node for node in self.primaries if node("CLUSTER", "COUNTKEYSINSLOT", slot))

    def configure(self, *setting):
        for node in self.running:
            node("CONFIG", "SET", *setting)

    def move(self, slot, source, target):
        """A key at a time, as slowly as it can be done, so that requests meet the slot half moved."""
        source_id, target_id = source("CLUSTER", "MYID"), target("CLUSTER", "MYID")
        target("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
        source("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
        while names := source("CLUSTER", "GETKEYSINSLOT", slot, 1):
            source("MIGRATE", self.host, target.port, names[0], 0, 5000, "REPLACE")
            time.sleep(0.002)
        for node in (target, source):
            node("CLUSTER", "SETSLOT", slot, "NODE", target_id)

    def _form(self):
        primaries, replicas = self.nodes[:3], self.nodes[3:]
        for number, node in enumerate(primaries):
            node("CLUSTER", "ADDSLOTSRANGE", SLOTS * number // 3, SLOTS * (number + 1) // 3 - 1)
            node("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
        for node in self.nodes[1:]:
            node("CLUSTER", "MEET", self.host, primaries[0].port, self._bus_ports[0])
        ids = [node("CLUSTER", "MYID") for node in self.nodes]
        wait_for(lambda: all(one in node("CLUSTER", "NODES") for node in self.nodes for one in ids))
        for replica, primary_id in zip(replicas, ids, strict=False):
            replica("CLUSTER", "REPLICATE", primary_id)
        wait_for(lambda: all(node.info("INFO", "replication")["master_link_status"] == "up" for node in replicas))
        wait_for(lambda: all(node("CLUSTER", "NODES").count(b"slave") == len(replicas) for node in self.nodes))
        wait_for(self.is_whole)
