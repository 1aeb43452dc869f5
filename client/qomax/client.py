"""Clients: the entry point of the SDK."""

import logging
import os
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

from qomax._arms import Arms, convert_arms
from qomax._config import ClientConfig, FilePath, load_tls_credentials
from qomax._connection import Connection
from qomax._converters import build_message, convert_strings, encode_json
from qomax._sync import ASYNCIO_BACKEND, SYNC_BACKEND, Backend, make_async, make_sync
from qomax.errors import DataLoss, InvalidArgument
from qomax.records import Direction, Status
from qomax.study import AsyncStudy, BaseStudy, Study
from qomax.v1 import qomax_pb2 as pb

logger = logging.getLogger("qomax")

_CODE_BY_DIRECTION = frozendict(maximize=pb.DIRECTION_MAXIMIZE, minimize=pb.DIRECTION_MINIMIZE)


class BaseClient[S: BaseStudy[Any]]:
    """The implementation that `Client` and `AsyncClient` share."""

    _study_type: type[S]
    _backend: ClassVar[Backend]

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        lease_seconds: float = 60,
        connect_seconds: float = 5,
        retry_seconds: float = 3600,
        worker: str | None = None,
        tls: bool | None = None,
        tls_ca: FilePath | None = None,
        client_cert: FilePath | None = None,
        client_key: FilePath | None = None,
    ) -> None:
        """Configure the client. It connects on the first call.

        Args:
            address: `HOST:PORT`, or a comma-separated list of replicas. The default is
                `QOMAX_ADDRESS`, or `127.0.0.1:50051`.
            token: The bearer token. The default is `QOMAX_TOKEN`.
            lease_seconds: The duration of the leases that the client renews. The trials of a
                crashed worker expire within this time.
            connect_seconds: The retry timeout until a server has responded for the first time.
            retry_seconds: The retry timeout after that. It also limits the wait during an outage,
                once this client has reported a reward.
            worker: The worker name stored with each trial. The default is `HOST:PID`.
            tls: Whether to use TLS. The default is true if `QOMAX_TLS` or any of the three PEM
                files is set.
            tls_ca: The PEM file of the trusted CAs. The default is `QOMAX_TLS_CA`, or the
                system's CAs.
            client_cert: The PEM file of the client certificate. The default is
                `QOMAX_CLIENT_CERT`.
            client_key: The PEM file of its private key. The default is `QOMAX_CLIENT_KEY`.

        Raises:
            InvalidArgument: An argument is invalid, or a PEM file cannot be read.
        """
        config = ClientConfig(
            address=address or os.environ.get("QOMAX_ADDRESS") or "127.0.0.1:50051",
            token=(os.environ.get("QOMAX_TOKEN", "") if token is None else token).strip(),
            tls=load_tls_credentials(
                tls=tls, tls_ca=tls_ca, client_cert=client_cert, client_key=client_key
            ),
            lease_seconds=lease_seconds,
            connect_seconds=connect_seconds,
            retry_seconds=retry_seconds,
            worker=worker,
        )
        self._connection = Connection(config, self._backend)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.address!r})"

    @property
    def address(self) -> str:
        """The server address, or the comma-separated addresses of the replicas."""
        return self._connection.config.address

    @property
    def token(self) -> str:
        """The bearer token, or an empty string."""
        return self._connection.config.token

    def study(self, name: str) -> S:
        """Create a handle to a study, without checking that the study exists.

        Args:
            name: The name of the study.

        Returns:
            A handle to the study.
        """
        return self._study_type(self._connection, name)

    async def _create_study(
        self,
        name: str,
        arms: Arms,
        *,
        policy: str | None = None,
        policy_options: Mapping[str, Any] | None = None,
        sampler: str | None = None,
        direction: Direction = "maximize",
        budget: int | None = None,
        target: float | None = None,
        max_seconds: float | None = None,
        max_cost: float | None = None,
        max_trials_without_improvement: int | None = None,
        prior: Iterable[str] = (),
        seed: int | None = None,
    ) -> S:
        """Create a study, or join it if it exists with the same settings.

        Args:
            name: The name of the study, unique on the server.
            arms: A list of names, or a mapping from name to JSON parameters. In a dict of
                parameters, each `Float`, `Int` or `Categorical` value is sampled per trial.
            policy: The name of the policy. The default is `rising-rank` with a search space;
                `tail-rank` with a prior, `max_seconds`, `max_cost` or a budget under 50 per arm;
                and otherwise `qomax-sda`.
            policy_options: The policy's options by name.
            sampler: `"gaussian-process"`, the default, or `"random"` for uniform sampling.
            direction: Whether to `"maximize"` or `"minimize"` the reward.
            budget: The number of results, completed or failed, that finishes the study. The
                failures of an outage do not count.
            target: A reward at least this good finishes the study.
            max_seconds: No trial starts later than this after the study's first one. The study
                then finishes, and open trials still count.
            max_cost: The study finishes when the reported costs reach this. Open trials reserve
                their expected cost.
            max_trials_without_improvement: The study finishes after this many results without a
                new best reward.
            prior: The names of studies of related problems. The search starts from the arms and
                the parameters that did well in them. Arms match by name, and no reward is copied.
            seed: The seed of the policy's tie-breaks, the sampler and the trials' seeds. None
                matches the seed of any existing study.

        Returns:
            A handle to the study.

        Raises:
            InvalidArgument: A setting or a search space is invalid.
            NotFound: A study in `prior` does not exist.
            Conflict: The study exists with different settings.
        """
        if direction not in tuple(_CODE_BY_DIRECTION):  # A tuple accepts unhashable values.
            raise InvalidArgument(f"direction: must be maximize or minimize, not {direction!r:.80}")
        request = build_message(
            pb.CreateStudyRequest,
            study=name,
            arms=convert_arms("arms", arms),
            sampler=sampler,
            policy=policy,
            policy_options_json=encode_json("policy_options", policy_options or {}),
            direction=_CODE_BY_DIRECTION[direction],
            budget=budget,
            target=target,
            max_seconds=max_seconds,
            max_cost=max_cost,
            max_trials_without_improvement=max_trials_without_improvement,
            prior=convert_strings("prior", prior),
            seed=seed,
        )
        response: pb.CreateStudyResponse = await self._connection.call_method(
            "CreateStudy", request
        )
        if response.study.finished:
            logger.warning(
                "Study %r is already finished; use another name or change its %s",
                name,
                response.study.finish_reason,
            )
        return self.study(name)

    async def _get_study(self, name: str) -> S:
        """Look up an existing study.

        Args:
            name: The name of the study.

        Returns:
            A handle to the study.

        Raises:
            NotFound: The study does not exist.
        """
        study = self.study(name)
        await study._fetch_study_message()
        return study

    async def _list_studies(self) -> list[S]:
        """List the studies on the server.

        Returns:
            A handle to each study, sorted by name.
        """
        return [self.study(message.name) for message in await self._list_study_messages()]

    async def _list_statuses(self) -> list[Status]:
        """Fetch the status of every study on the server.

        Returns:
            The statuses, sorted by study name.
        """
        return [Status.from_message(message) for message in await self._list_study_messages()]

    async def _delete_study(self, name: str) -> None:
        """Delete a study and all of its trials.

        Args:
            name: The name of the study.

        Raises:
            NotFound: The study does not exist.
        """
        # The id prevents a retry from deleting a new study with the same name.
        try:
            study_id = (await self.study(name)._fetch_study_message()).id
        except DataLoss:
            study_id = None
        request = pb.DeleteStudyRequest(study=name, id=study_id)
        await self._connection.call_method("DeleteStudy", request)

    async def _list_study_messages(self) -> list[pb.Study]:
        messages: list[pb.Study] = []
        request = pb.ListStudiesRequest()
        while True:
            page: pb.ListStudiesResponse = await self._connection.call_method(
                "ListStudies", request
            )
            messages += page.studies
            if not page.next_page_token:
                return messages
            request.page_token = page.next_page_token


class Client(BaseClient[Study]):
    """A blocking client of one server or of several replicas.

    It is thread-safe, fork-safe and picklable. As a context manager, it closes on exit.

    Attributes:
        address: The server address, or the comma-separated addresses of the replicas.
        token: The bearer token, or an empty string.
    """

    _study_type = Study
    _backend = SYNC_BACKEND

    create_study = make_sync(BaseClient[Study]._create_study)
    get_study = make_sync(BaseClient[Study]._get_study)
    list_studies = make_sync(BaseClient[Study]._list_studies)
    list_statuses = make_sync(BaseClient[Study]._list_statuses)
    delete_study = make_sync(BaseClient[Study]._delete_study)

    def close(self) -> None:
        """Release the open trials that have no `key` and no fixed lease, and disconnect."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(BaseClient[AsyncStudy]):
    """The asyncio version of `Client`, with the same arguments. It supports `async with`."""

    _study_type = AsyncStudy
    _backend = ASYNCIO_BACKEND

    create_study = make_async(BaseClient[AsyncStudy]._create_study)
    get_study = make_async(BaseClient[AsyncStudy]._get_study)
    list_studies = make_async(BaseClient[AsyncStudy]._list_studies)
    list_statuses = make_async(BaseClient[AsyncStudy]._list_statuses)
    delete_study = make_async(BaseClient[AsyncStudy]._delete_study)

    async def close(self) -> None:
        """Release the open trials that have no `key` and no fixed lease, and disconnect."""
        await self._backend.run_blocking(self._connection.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
