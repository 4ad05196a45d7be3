"""One try at saving one step: where its files and its messages go."""

from mindformers_ckpt.engine.link import ROOT, Link
from mindformers_ckpt.engine.mailbox import FolderMailbox
from mindformers_ckpt.formats import paths
from mindformers_ckpt.root.writer import publisher_for
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.store.waiting import once_visible


class Attempt:
    """An attempt as every rank sees it. Its folder is not synced: after a power loss it is only a leftover."""

    def __init__(
        self, root: Location, attempt_id: str, timeout: float, link: Link | None = None, channel: str = ROOT
    ) -> None:
        self._timeout = timeout
        self.id = attempt_id
        self.tag = publisher_for(root).file_tag(attempt_id)  # in the names of its tensor files
        self.folder = root / paths.WORK / attempt_id
        self.staged = self.folder / "data"  # is published as the step's folder
        self.data = self.staged  # takes the tensor files, unless rank 0 says that they go straight to their place
        self.mail = link.mailbox(self.folder, timeout, channel) if link else FolderMailbox(self.folder, timeout)

    def make_folders(self, *folders: Location) -> None:
        """Every rank does, so none waits for another."""

        def make() -> None:
            for folder in (self.folder.parent, self.folder, *folders):
                folder.make_folder()
            for folder in folders if self.folder.store.may_lag else ():
                folder.list()

        once_visible(make, self._timeout)
