"""Who is master and who owns each GID, through any faults."""

from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from ibwire.sim.scenarios.gateway import Model, Settings
from ibwire.sim.scenarios.gateway.addresses import VIRTUAL_FUNCTIONS, make_system_guid, rebalance_gids
from ibwire.sim.simulation import NS

MS = 10**6
INTERVAL, TIMEOUT = 100 * MS, 300 * MS


def run_gateway(*faults, duration_ns=1500 * MS, until=None, **options):
    timers = {"keepalive_interval_ns": INTERVAL, "keepalive_timeout_ns": TIMEOUT}
    model = Model(Settings(fault=faults or ("none",), duration_ns=duration_ns, hosts=1, **timers | options))
    model.simulation.run((until or duration_ns) * NS)
    return model


def get_rows(model, key):
    return next(each.rows for each in model.build_outcome().tables if each.key == key)


def masters(model):
    return [row.appliance for row in get_rows(model, "masters")]


def adapters(model):
    return [adapter for appliance in model.appliances for adapter in appliance.adapters]


def owners(model):
    return {gid: adapter.name for adapter in adapters(model) for gid in adapter.gids}


@pytest.mark.parametrize(("appliances", "shares"), [(1, {8: 8}), (3, {3: 16, 2: 8}), (4, {2: 32})])
def test_64_gids_are_spread_evenly_over_appliances_of_8_adapters(appliances, shares):
    model = run_gateway(appliances=appliances)
    assert [len(each.adapters) for each in model.appliances] == [8] * appliances
    assert sorted(owners(model)) == list(range(64))
    assert Counter(row.gids for row in get_rows(model, "ports")) == shares


@pytest.mark.parametrize(("part", "gone"), [("gw1/ib3", "gw1/ib3"), ("gw2/eth3", "gw2/ib3"), ("gw1", "gw1/")])
def test_the_gids_of_what_fails_move_and_no_others(part, gone):
    before, model = owners(run_gateway()), run_gateway(f"500ms:fail:{part}")
    moved = {gid for gid, port in owners(model).items() if port != before[gid]}
    assert moved == {gid for gid, port in before.items() if port.startswith(gone)}
    (row,) = get_rows(model, "faults")
    assert row.gids_lost == row.gids_moved == len(moved) > 0
    # A port is reported, and an appliance has to be missed.
    assert TIMEOUT - INTERVAL < row.outage_ns < TIMEOUT + 11 * MS if part == "gw1" else row.outage_ns < 11 * MS


def test_an_appliance_that_comes_back_gets_its_share_and_does_not_displace_the_master():
    model = run_gateway("300ms:fail:gw1", "900ms:restore:gw1", priorities=(200, 100))
    assert masters(model) == ["gw1", "gw2"]
    assert {row.gids for row in get_rows(model, "ports")} == {4}


def test_on_timeout_the_backup_with_the_highest_priority_takes_over():
    model = run_gateway("500ms:fail:gw2", appliances=4, priorities=(101, 255, 1))
    assert masters(model) == ["gw2", "gw1"]
    assert TIMEOUT - INTERVAL < get_rows(model, "masters")[1].from_ns - 500 * MS < TIMEOUT + 21 * MS


def test_the_default_priority_is_100():
    model = run_gateway("500ms:fail:gw1", appliances=3, priorities=(101,), seed=2)
    assert [row.priority for row in get_rows(model, "masters")] == [101, 100]
    assert masters(run_gateway(priorities=(99,))) == ["gw2"]


def test_the_higher_system_guid_breaks_a_tie():
    assert make_system_guid(3) > make_system_guid(2) > make_system_guid(1)
    assert masters(run_gateway("500ms:fail:gw3", appliances=3)) == ["gw3", "gw2"]


def test_priority_0_resigns_with_no_timeout_and_no_move():
    model = run_gateway("500ms:priority:gw2=0")
    old, new = get_rows(model, "masters")
    assert (old.appliance, old.until_ns, old.ending, new.appliance) == ("gw2", 500 * MS, "resigned", "gw1")
    assert new.from_ns < 521 * MS
    assert not {"timeout", "moved"} & set(model.simulation.counts)


def test_with_no_eligible_member_nothing_moves():
    model = run_gateway("500ms:fail:gw2", priorities=(0, 1))
    assert masters(model) == ["gw2"]
    assert get_rows(model, "faults")[0].outage_ns is None
    assert (
        model.build_outcome().summary[-1]
        == "At the end there is no master, and 32 of the 64 GIDs are served by 8 ports."
    )


def test_a_domain_that_is_down_from_the_start_has_an_outage_until_it_comes_up():
    faults = get_rows(run_gateway("0:fail:gw1", "600ms:restore:gw1", appliances=1), "faults")
    assert [row.outage_ns // MS for row in faults] == [630, 30]


def test_a_master_that_restarts_at_once_leaves_the_gids_where_they_were():
    model = run_gateway("200ms:fail:gw1/ib1", "500ms:fail:gw2", "510ms:restore:gw2")
    assert masters(model) == ["gw2", "gw2"]
    assert [row.gids_moved for row in get_rows(model, "faults")] == [4, 0, 0]


@given(st.lists(st.integers(0, 9), min_size=64, max_size=64), st.sets(st.integers(1, 32), min_size=1))
def test_spreading_is_even_and_moves_the_fewest(before, ports):
    after = rebalance_gids(before, sorted(ports))
    share, extra = divmod(64, len(ports))
    quotas = [share + (at < extra) for at in range(len(ports))]
    assert sorted((after.count(port) for port in ports), reverse=True) == quotas
    had = sorted((before.count(port) for port in ports), reverse=True)
    assert sum(old == new for old, new in zip(before, after, strict=True)) == sum(map(min, had, quotas))


# Around the times for which a member waits: the hold-down, an election and the timeout.
GAPS = st.sampled_from([0, 1, 200, 10 * MS, 10 * MS + 300, 20 * MS, 30 * MS, TIMEOUT]) | st.integers(0, 400 * MS)
PARTS = st.sampled_from(["", "", "", "/ib1", "/ib2", "/eth1"])


@st.composite
def domains(draw):
    count = draw(st.integers(1, 4))
    names, priorities = st.integers(1, count), st.sampled_from([100, 100, 0, 1, 255])
    actions = st.one_of(
        st.builds("{}:gw{}{}".format, st.sampled_from(["fail", "restore"]), names, PARTS),
        st.builds("{}:gw{}".format, st.sampled_from(["fail", "restore"]), names),
        st.builds("priority:gw{}={}".format, names, priorities),
    )
    steps = draw(st.lists(st.tuples(GAPS, actions), min_size=1, max_size=10))
    # After the host has found its gateway, or while the domain starts.
    return [(draw(st.sampled_from([500 * MS, 0])), "restore:gw1"), *steps], {
        "appliances": count,
        "priorities": tuple(draw(priorities) for _ in range(count)),
        "distance_metres": draw(st.sampled_from([10, 0, 10**6])),
        "link_rate": draw(st.sampled_from([200 * 10**9, 10**8])),
        "seed": draw(st.integers(0, 9)),
    }


@given(domains())
@example(([(500 * MS, "fail:gw1/eth1"), (100 * MS, "restore:gw1/eth1")], {"appliances": 2}))
@example(([(0, f"fail:gw1/ib{port}") for port in range(2, 9)] + [(500 * MS, "fail:gw2")], {"appliances": 2}))
@example(([(500 * MS, "fail:gw1/ib1"), (1, "restore:gw1/ib1"), (0, "fail:gw2"), (1, "restore:gw2")], {"appliances": 2}))
def test_once_timers_settle_each_gid_has_one_owner_and_the_domain_one_master(domain):
    steps, options = domain
    time, faults, failed = 0, [], set()
    priorities = dict(enumerate(options.get("priorities", (100, 100)), 1))
    for gap, action in steps:
        time += gap
        faults.append(f"{time}ns:{action}")
        verb, what = action.split(":")
        if verb == "priority":
            priorities[int(what[2])] = int(what[4:])
        else:
            (failed.add if verb == "fail" else failed.discard)(what)
    # The timeout, one more bid, an election over the longest cables, and the claims.
    settled = time + TIMEOUT + INTERVAL + 250 * MS
    model = run_gateway(*faults, duration_ns=settled + 400 * MS, until=settled, **options)
    (host,) = model.hosts
    has_gateway, moves = bool(host.gateway), len(model.history.moves)
    model.simulation.run(model.settings.duration_ns * NS)

    terms = model.history.terms
    assert all(one.stop is not None and one.stop <= following.start for one, following in pairwise(terms))
    alive = [each for each in model.appliances if each.name not in failed]
    believed = {each.member.master for each in alive}
    if not any(priorities[each.number] for each in alive):
        assert believed <= {None}
        return
    (master,) = believed
    assert [each.number for each in alive if each.number == master and priorities[master]] == [model.history.master]

    live = [
        adapter
        for each in alive
        for port, adapter in enumerate(each.adapters, 1)
        if not {f"{each.name}/ib{port}", f"{each.name}/eth{port}"} & failed
    ]
    assert sorted(gid for adapter in adapters(model) for gid in adapter.gids) == list(range(64))
    assert {len(adapter.gids) for adapter in live} <= {64 // len(live), -(-64 // len(live))}
    assert sum(len(adapter.gids) for adapter in live) == 64
    routes = model.ib_switch.routes
    assert all(routes[VIRTUAL_FUNCTIONS[gid].lid] == routes[each.id.lid] for each in live for gid in each.gids)
    assert len(model.history.moves) == moves
    if has_gateway:
        assert all(sent < settled * NS for sent in host.unanswered.values())
