import copy

from torch import nn

from torchbandits.state import Composite


def test_a_submodule_reads_as_the_one_registered_after_every_change():
    whole = Composite()
    whole.part = nn.Identity()
    assert vars(whole)["part"] is whole.get_submodule("part")
    for change in (setattr, Composite.add_module, Composite.register_module):
        for part in (None, nn.Identity()):
            change(whole, "part", part)
            assert whole.part is part
    other = copy.deepcopy(whole)
    assert other.part is next(other.children()) is not whole.part
    del whole.part
    assert not hasattr(whole, "part")
