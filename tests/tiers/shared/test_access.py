"""Passwords, TLS and encryption, and what `kvtier doctor` says of them."""

import asyncio
import json
import logging
import secrets
import subprocess
from types import SimpleNamespace
from urllib.parse import quote

import pytest
import uvloop
from click.testing import CliRunner

import kvtier
from kvtier.cli import main
from kvtier.keys import fold_keys
from kvtier.tiers.shared.format import Head
from tests.support.blocks import KIB, chain, get, payload, tier, until
from tests.support.valkey import SLOTS, Valkey, free_port, wait_for
from tests.tiers.shared.fleet import in_service, node, publish, shared_by

pytestmark = pytest.mark.valkey

KEYS = chain("a", 4)
PASSWORD = "s3cr3t/@?#:"
ACL = (
    "~kvtier:* +ping +hello +get +mget +set +touch +unlink +scan +lrange +rpush +rpushx +asking +cluster|slots "
    "+eval +lindex +lset +ltrim"
)


def at(url):
    return SimpleNamespace(url=url)


@pytest.fixture
def guarded(valkey, caplog):
    """Yield the URL of a user who may do only what the manual lists."""
    caplog.set_level(logging.DEBUG)
    valkey("ACL", "SETUSER", "fleet", "on", f">{PASSWORD}", *ACL.split())
    valkey("ACL", "SETUSER", "default", "resetpass", ">another")
    yield f"valkey://fleet:{quote(PASSWORD)}@127.0.0.1:{valkey.port}"
    assert not [record for record in caplog.get_records("call") if "s3cr3t" in record.getMessage()]


@pytest.fixture
def key_file(tmp_path):
    (path := tmp_path / "key").write_text(secrets.token_hex(32))
    return path


async def refusal(server, *store, **settings):
    with pytest.raises(kvtier.KVTierError) as caught:
        await node(server, *store, **settings).open()
    assert "s3cr3t" not in str(caught.getrepr(style="native"))
    return str(caught.value)


def doctor(tmp_path, **shared):
    (path := tmp_path / "kv.json").write_text(json.dumps({"shared": shared}))
    output = CliRunner().invoke(main, ["doctor", "--settings", str(path), "--json"]).stdout
    assert "s3cr3t" not in output
    return {check["name"]: (check["status"], check["found"]) for check in json.loads(output)["checks"]}


async def test_the_documented_acl_is_enough_and_the_password_is_shown_nowhere(valkey, guarded, request):
    assert ACL in (request.config.rootpath / "docs/shared.md").read_text()
    await publish(at(guarded), KEYS)
    async with node(at(guarded)) as cache:
        assert await cache.find(KEYS) == (await get(cache, KEYS)).blocks == 4
        await cache.purge(everything=True)
        valkey.kill()
        await in_service(cache, False)
        assert "s3cr3t" not in f"{cache.stats()} {cache.settings!r} {cache.settings.model_dump_json()}"


async def test_a_wrong_or_missing_password_is_refused_at_open(valkey, guarded):
    for url in guarded.replace("s3cr3t", "s3cr3t!"), valkey.url:
        assert "refuses the user and password" in await refusal(at(url))
    assert "ACL forbids" in await refusal(at(guarded), shared={"prefix": "other"})


async def test_a_user_who_may_only_read_gets_hits_and_one_warning(valkey, guarded, caplog):
    await publish(at(guarded), KEYS)
    valkey("ACL", "SETUSER", "fleet", "-set")
    async with node(at(guarded)) as cache:
        for name in "bc":
            assert (await cache.put(chain(name, 1), [b"x"])).blocks == 1 and not await cache.flush()
        assert (await get(cache, KEYS)).blocks == 4 and caplog.text.count("ACL forbids") == 1


async def test_a_database_that_is_not_there_or_several_servers_are_refused(valkey):
    assert "has no database 99" in await refusal(at(f"{valkey.url}/99"))
    assert "not part of a cluster" in await refusal(at(f"{valkey.url},127.0.0.1:{valkey.port}"))


async def test_a_log_that_is_not_ours_or_is_newer_is_refused_and_left(valkey):
    valkey("SET", "kvtier:purges", "mine")
    valkey("RPUSH", "newer:purges", b"kvtier\x03\x00")
    assert "is not kvtier's" in await refusal(valkey)
    assert "format 3" in await refusal(valkey, shared={"prefix": "newer"})
    assert valkey("GET", "kvtier:purges") == b"mine"


@pytest.mark.parametrize("cluster", ["no", "yes"])
async def test_tls_works_and_checks_the_server(tmp_path, cluster):
    certificate, key, port = tmp_path / "cert.pem", tmp_path / "key.pem", free_port()
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=test -addext"
    arguments = [*make.split(), "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run(arguments, check=True, capture_output=True)
    files = {"tls_cert_file": certificate, "tls_key_file": key, "tls_ca_cert_file": certificate}
    modes = {"cluster_enabled": cluster, "tls_cluster": "yes", "cluster_port": free_port()}
    with Valkey(tmp_path, tls_port=port, **files, **modes) as server:
        if cluster == "yes":
            server("CLUSTER", "ADDSLOTSRANGE", 0, SLOTS - 1)
            wait_for(lambda: server.info("CLUSTER", "INFO")["cluster_state"] == "ok")
        url = f"valkeys://127.0.0.1:{port}?ssl_certfile={certificate}&ssl_keyfile={key}"
        trusting = f"{url}&ssl_ca_certs={certificate}"
        await publish(at(trusting), KEYS, 600 * KIB)
        async with node(at(trusting.replace("valkeys", "rediss"))) as cache:
            assert (await get(cache, KEYS, 600 * KIB)).blocks == 4

        async def with_a_lost_piece(keys):
            earlier = set(server.pieces())
            async with node(at(trusting), host=0) as cache:
                await shared_by(cache, keys, 600 * KIB)
                assert (await get(cache, keys, 600 * KIB)).blocks == 4
                server("DEL", min(set(server.pieces()) - earlier))
                assert (await get(cache, keys, 600 * KIB, chained=False)).blocks == 3
                assert tier(cache, "shared")["outages"] == 0

        for run in asyncio.run, uvloop.run:
            await asyncio.to_thread(run, with_a_lost_piece(chain(run.__module__, 4)))
        assert "is not trusted" in await refusal(at(url))
        assert "mismatch" in await refusal(at(trusting.replace("127.0.0.1", "localhost")))
        assert "ssl_ca_certs cannot be loaded" in await refusal(at(f"{url}&ssl_ca_certs={tmp_path}/none"))


async def test_with_a_key_no_plaintext_reaches_the_server_and_another_key_is_refused(valkey, key_file, monkeypatch):
    await publish(valkey, KEYS, 600 * KIB, shared={"key_file": key_file})
    assert not valkey.holds(payload(KEYS[0], 64))
    assert "Give its key" in await refusal(valkey)
    monkeypatch.setenv("KVTIER_SHARED_KEY", secrets.token_hex(32))
    assert "KVTIER_SHARED_KEY holds the wrong key" in await refusal(valkey)
    async with node(valkey, shared={"key_file": key_file}) as cache:
        assert (await get(cache, KEYS, 600 * KIB)).blocks == 4


async def test_the_key_of_the_ssd_encrypts_the_shared_tier_too(valkey, store, key_file):
    async with node(valkey, store, ssd={"key_file": key_file}) as cache:
        await shared_by(cache, KEYS)
    assert not valkey.holds(payload(KEYS[0], 64))
    await publish(valkey, KEYS, shared={"prefix": "plain"})
    assert valkey.holds(payload(KEYS[0], 64))
    assert "asks for encryption" in await refusal(valkey, store, ssd={"key_file": key_file}, shared={"prefix": "plain"})


async def test_a_forgery_with_a_right_checksum_is_a_miss(valkey, key_file):
    from xxhash import xxh3_64_intdigest

    await publish(valkey, KEYS[:1], shared={"key_file": key_file})
    (name,), (piece,) = valkey.heads(), valkey.pieces()
    key, forged = bytes.fromhex(name[-33:-1].decode()), bytes(16 * KIB)
    head = Head.decode(key, valkey("GET", name))._replace(checksum=xxh3_64_intdigest(forged, fold_keys([key])[0]))
    valkey("MSET", name, head.encode(key), piece, forged)
    async with node(valkey, shared={"key_file": key_file}) as cache:
        assert (await get(cache, KEYS[:1])).reason == "damaged"


async def test_a_node_stays_out_of_a_fleet_that_has_started_afresh_with_another_key(valkey, key_file, caplog):
    async with node(valkey) as plain:
        with valkey.client.pipeline() as at_once:
            at_once.delete("kvtier:purges").rpush("kvtier:purges", b"kvtier\x01\x00" + b"k" * 32).execute()
        await until(lambda: "stays out of service" in caplog.text)
        await plain.put(KEYS[:1], [b"plain"])
        assert not await plain.flush() and not valkey.pieces()


def test_doctor_tells_what_the_server_will_do_and_changes_nothing(valkey, guarded, tmp_path):
    assert doctor(tmp_path, url=guarded)["shared"][0] == "ok"
    assert doctor(tmp_path, url=valkey.url)["shared"][0] == "fail"
    valkey("ACL", "SETUSER", "fleet", "+info")
    assert "no maxmemory" in doctor(tmp_path, url=guarded)["eviction"][1]
    for policy, status in {"noeviction": "warn", "allkeys-lru": "warn", "volatile-lru": "ok"}.items():
        valkey("CONFIG", "SET", "maxmemory", "64mb", "maxmemory-policy", policy)
        assert doctor(tmp_path, url=guarded)["eviction"][0] == status
    assert valkey("DBSIZE") == 0
    valkey.kill()
    assert "cannot be reached" in doctor(tmp_path, url=guarded)["shared"][1]
