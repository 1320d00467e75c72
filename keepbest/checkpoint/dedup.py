"""Finding the weights of a run's first checkpoint in the experiment's pool, where another run has put them."""

from collections.abc import Callable, Iterable, Mapping

from keepbest.distributed.peers import Peers
from keepbest.store.location import Location
from keepbest.store.manifest import File, Slice
from keepbest.store.pool import Offer, Pool

Borrow = Callable[[Iterable[str]], None]  # Names files in the run's journal.


def borrowed(run: Location, wanted: Mapping[str, int], borrow: Borrow, peers: Peers) -> dict[str, tuple[Slice, File]]:
    """Where these pieces are, by digest. Each file is read by one rank first, since a damaged one must not spread."""
    pool, everyones = Pool.of_run(run), {digest: n for some in peers.gather(wanted) for digest, n in some.items()}

    def choose() -> dict[str, Offer]:
        if offers := pool.offers_of(everyones):
            borrow(offers)
        return offers

    offers = peers.on_first(choose)
    mine = list(offers)[peers.rank :: peers.size]
    taken = peers.together(lambda: [path for path in mine if pool.take(path, offers[path], run)])
    return {
        digest: (Slice(file=path, offset=offset, start=0, stop=0, digest=digest), offers[path].file)
        for path in (path for some in taken for path in some)
        for digest, offset in offers[path].offsets.items()
    }
