"""What differs on a GPU, as far as a CPU can show it."""

import pytest
import torch

import keepbest
from keepbest.checkpoint import digest, layout
from keepbest.checkpoint.items import capture
from keepbest.checkpoint.pieces import my_pieces
from keepbest.checkpoint.stateful import set_state
from keepbest.system.devices import pinnable
from tests.support.projects import same_weights


def test_a_generator_from_another_kind_of_device_is_seeded_from_its_state(said):
    drawn = []
    for byte in (1, 1, 2):
        set_state(generator := torch.Generator(), torch.full((16,), byte, dtype=torch.uint8))  # As CUDA's is.
        drawn.append(torch.rand(1, generator=generator).item())
    assert drawn[0] == drawn[1] != drawn[2] and "another kind of device" in said()


def test_an_expanded_batch_can_be_copied_as_pinning_does_and_others_keep_their_layout():
    batch = pinnable(torch.arange(3.0).expand(4, 3))
    assert torch.empty_strided(batch.shape, batch.stride()).copy_(batch).tolist() == [[0, 1, 2]] * 4
    images = torch.ones(2, 3, 4, 4).to(memory_format=torch.channels_last)
    assert pinnable(images) is images


def test_a_channels_last_model_trains_and_resumes_under_fsdp(project):
    recipe = project.add("""
    def setup(self, run):
        net = nn.Sequential(nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 3, 2), nn.Flatten())
        self.model = run.prepare(net.to(memory_format=torch.channels_last))
""")
    for run, epochs in (("unbroken", 2), ("first", 1), ("first", 2)):
        project.train(run=run, recipe=recipe, epochs=epochs, workers=2, strategy="fsdp")
    assert same_weights(project.weights(), project.weights("unbroken"))


@pytest.mark.parametrize("background", [True, False])
def test_weights_in_another_order_are_flattened_one_piece_at_a_time(tmp_path, monkeypatch, background):
    monkeypatch.setattr(layout, "FILE_BYTES", 4 * 50)
    model, fresh = (torch.nn.Conv2d(3, 7, 3).to(memory_format=torch.channels_last) for _ in range(2))
    pieces = my_pieces(capture({"model": model}), 0, 1)
    own = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    assert len(pieces) > 3 and {piece.data[0].untyped_storage().data_ptr() for piece in pieces} == own
    with keepbest.open_run("toy/first", storage=tmp_path, background=background) as run:
        run.save(1, model=model)
    with keepbest.open_run("toy/first", storage=tmp_path) as run:
        run.restore(model=fresh)
    assert same_weights(fresh.state_dict(), model.state_dict()) and not fresh.weight.is_contiguous()


def test_the_hash_that_a_device_takes_tells_a_changed_bit_and_an_exchange():
    def hashed(values):
        return digest._sum_on_device(values.view(torch.uint8))

    values = torch.rand(2**20 + 5)
    flipped, exchanged = values.clone(), values.clone()
    flipped.view(torch.int32)[-1] ^= 1
    exchanged[[3, 9]] = values[[9, 3]]
    assert hashed(values) == hashed(values.clone()) and len({*map(hashed, (values, flipped, exchanged))}) == 3
    assert hashed(torch.tensor([1, 2, 3], dtype=torch.uint8)) != hashed(torch.tensor([1, 2, 4], dtype=torch.uint8))
