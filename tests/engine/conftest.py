import pytest

from outsize.planner.tile_search import TileSearch


@pytest.fixture
def one_row_tiles(monkeypatch):
    """The outermost loop of every pass takes the shortest steps that it can."""
    final = TileSearch.final

    def shortest(search, room, inflation):
        tiles = final(search, room, inflation)
        if not (tiles and tiles.tile):
            return tiles
        return search.at((search._snap(0, 1), *tiles.tile[1:]), tiles.workers, inflation)

    monkeypatch.setattr(TileSearch, "final", shortest)
