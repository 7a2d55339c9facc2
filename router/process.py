"""Which of a router's processes this is. With --api-server-count, several share its ports."""

import os
from dataclasses import dataclass

_VARIABLE = "OCTAVO_ROUTER_PROCESS"


@dataclass(frozen=True, slots=True)
class RouterProcess:
    number: int = 0
    # Where each process answers the others and their supervisor, on loopback. None if it is alone.
    private_ports: tuple[int, ...] = ()

    @property
    def shares_ports(self) -> bool:
        return bool(self.private_ports)

    def urls_of_others(self, path: str) -> dict[int, str]:
        return {
            number: f"http://127.0.0.1:{port}{path}"
            for number, port in enumerate(self.private_ports)
            if number != self.number
        }

    def variables(self) -> dict[str, str]:
        """The environment in which `from_environment` gives this."""
        return {_VARIABLE: " ".join(map(str, (self.number, *self.private_ports)))}

    @staticmethod
    def from_environment() -> "RouterProcess":
        number, *ports = map(int, os.environ.get(_VARIABLE, "0").split())
        return RouterProcess(number, tuple(ports))


ALONE = RouterProcess()
