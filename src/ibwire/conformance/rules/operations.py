"""Rules for each operation, when nothing is lost or wrong."""

from ibwire.conformance.bench import Bench
from ibwire.conformance.rules.common import IMMEDIATE, find_region, find_unknown_key, list_lengths, rule
from ibwire.craft.verbs import Access
from ibwire.headers import NakCode


@rule("write.lengths", "A WRITE of any length stores its bytes, and not its pad.")
def _(bench: Bench) -> None:
    for length in list_lengths(bench.mtu):
        bench.play(*bench.write(length))


@rule("write.unaligned", "A WRITE may start at any address.")
def _(bench: Bench) -> None:
    bench.play(*bench.write(2 * bench.mtu + 5, 3), *bench.write(2, 3 * bench.mtu + 7))


@rule("write.empty", "A WRITE of no bytes needs no valid key or address.")
def _(bench: Bench) -> None:
    bench.play(*bench.write(0), *bench.write(0, va=0, r_key=find_unknown_key(bench, range(8, 32))))


@rule("write.last_byte", "A WRITE may end at the region's last byte.")
def _(bench: Bench) -> None:
    bench.play(*bench.write(5, len(bench.region.data) - 5))


@rule("write.immediate", "A WRITE with immediate completes one receive, with the length of the whole message.")
def _(bench: Bench) -> None:
    for length in (2 * bench.mtu + 1, 5, 0):
        bench.post_recv(0)
        bench.play(*bench.write(length, immediate=IMMEDIATE + length))


@rule("write.no_receive", "A WRITE without immediate leaves a posted receive alone.")
def _(bench: Bench) -> None:
    bench.post_recv()
    bench.play(*bench.write(), *bench.send())


@rule("send.lengths", "A SEND of any length fits a receive of exactly that length.")
def _(bench: Bench) -> None:
    for length in [*list_lengths(bench.mtu), 0]:
        bench.post_recv(length)
        bench.play(*bench.send(length))
        bench.check_completions()


@rule("send.immediate", "A SEND's immediate data reaches the completion, and not the buffer.")
def _(bench: Bench) -> None:
    for length in (bench.mtu + 1, 5, 0):
        bench.post_recv()
        bench.play(*bench.send(length, immediate=IMMEDIATE + length))


@rule("send.invalidate", "A SEND with invalidate revokes the key.")
def _(bench: Bench) -> None:
    region = find_region(
        bench, lambda each: each.can_invalidate and Access.REMOTE_WRITE in each.access, "can be invalidated"
    )
    bench.post_recv()
    bench.play(*bench.write(va=region.va, r_key=region.r_key), *bench.send(bench.mtu + 1, invalidate=region.r_key))
    bench.refuse(NakCode.REMOTE_ACCESS_ERROR, *bench.write(va=region.va, r_key=region.r_key))


@rule("read.lengths", "A READ of any length returns its bytes, and uses a PSN for each packet of its response.")
def _(bench: Bench) -> None:
    bench.fill()
    for offset, length in enumerate(list_lengths(bench.mtu)):
        bench.play(*bench.read(length, offset))


@rule("read.empty", "A READ of no bytes needs no valid key or address, and uses one PSN.")
def _(bench: Bench) -> None:
    bench.play(*bench.read(0), *bench.read(0, va=0, r_key=find_unknown_key(bench, range(8, 32))))


@rule("atomic.fetch_add", "A fetch-and-add returns the original value, and adds in 64 bits.")
def _(bench: Bench) -> None:
    bench.store(0x01020304_FFFFFFFF)
    for add in (1, 5 << 32, (1 << 64) - 2, 0):
        bench.play(*bench.fetch_add(add))


@rule("atomic.compare_swap", "A compare-and-swap returns the original value, and swaps only if all 64 bits match.")
def _(bench: Bench) -> None:
    bench.store(value := 0x01020304_05060708)
    for number, compare in enumerate((value ^ 1, value ^ 1 << 63, value, value), 1):
        bench.play(*bench.connection.compare_swap(compare, 0x11223344_55667700 + number, **bench.locate()))


@rule("atomic.write", "An ATOMIC WRITE stores 8 bytes, and gets an empty READ response.")
def _(bench: Bench) -> None:
    bench.play(*bench.connection.atomic_write(bench.make_data(8), **bench.locate(8)))


@rule("flush.range", "A FLUSH gets an empty READ response, and uses one PSN.")
def _(bench: Bench) -> None:
    bench.play(*bench.write(), *bench.connection.flush(2 * bench.mtu, **bench.locate()))
