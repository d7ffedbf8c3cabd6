"""The parts of a running service, without HTTP: its replica, mirror, peers, event queue and background tasks."""

from fedledger.federation import Federation
from fedledger.service.attestation import AutomaticAttester
from fedledger.service.checkpoints import CheckpointPublisher
from fedledger.service.follower import HistoryFollower
from fedledger.service.mirror import EvidenceMirror
from fedledger.service.outbox import EventOutbox
from fedledger.service.peers import PeerDirectory
from fedledger.service.replica import HistoryReplica
from fedledger.service.settings import ServiceSettings
from fedledger.service.tasks import PeriodicTask
from fedledger.service.tokens import load_webhook_secret
from fedledger.service.webhooks import WebhookSender
from ledger.remote.peers import get_service_directory
from ledger.storage.files import create_private_directory

_PEER_EXCHANGE_SECONDS = 30
_CHECKPOINT_POLL_SECONDS = 5
_MAX_WEBHOOK_RETRY_SECONDS = 300


class MemberNode:
    """The service of `federation`'s acting member at `url`. The caller starts and stops `tasks`."""

    def __init__(self, federation: Federation, replica: HistoryReplica, settings: ServiceSettings, url: str) -> None:
        ledger = federation.ledger
        state = replica.get_state()
        member = federation.actor.get_member_number(state)
        ledger.home.keys.get(state.members[member].key)  # prompt for a passphrase now, not on a background thread
        self.member_name = state.members[member].name
        # The default member changes with the coordinator if the home holds several keys.
        self.federation = federation.as_member(self.member_name)
        self.replica = replica
        self.settings = settings
        self.url = url
        self.mirror = EvidenceMirror(ledger, replica)
        self.peers = PeerDirectory(self.federation.actor, replica, self.get_public_key, url, settings.peer_urls)
        queue_file = create_private_directory(get_service_directory(ledger.home)) / "events.sqlite"
        self.outbox = EventOutbox(queue_file, settings.webhook_urls, len(replica.history.record_events))
        self.follower = HistoryFollower(ledger, replica, self.outbox, member, settings.round_timeout)
        self.attester = AutomaticAttester(self.federation, replica, self.outbox, member, settings.aggregators)
        self.checkpoints = CheckpointPublisher(self.federation, replica, settings.attest)
        self._evidence_task = PeriodicTask("evidence", self._mirror_and_attest, settings.poll_interval)
        self.tasks = [
            PeriodicTask("chain", self._follow_chain, settings.poll_interval, max_retry_delay=5),
            self._evidence_task,
            PeriodicTask("peers", self.peers.exchange_announcements, _PEER_EXCHANGE_SECONDS),
            PeriodicTask("checkpoint", self.checkpoints.update_checkpoint, _CHECKPOINT_POLL_SECONDS, 60),
            *(self._create_webhook_task(number, url) for number, url in enumerate(settings.webhook_urls, 1)),
        ]

    def get_public_key(self, digest: bytes) -> bytes:
        """Return the public key `digest` from the mirror."""
        return self.mirror.store.get_public_key(digest)

    def _follow_chain(self) -> None:
        if self.follower.follow_chain():
            self._evidence_task.wake()

    def _mirror_and_attest(self) -> None:
        self.mirror.synchronize()
        if self.settings.attest:
            self.attester.attest_new_rounds(self.mirror.missing_count)

    def _create_webhook_task(self, number: int, url: str) -> PeriodicTask:
        sender = WebhookSender(self.outbox, url, load_webhook_secret(self.federation.ledger.home))
        interval = self.settings.poll_interval
        return PeriodicTask(f"webhook-{number}", sender.send_pending_events, interval, _MAX_WEBHOOK_RETRY_SECONDS)
