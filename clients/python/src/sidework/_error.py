import grpc


class SideworkError(Exception):
    """A failed call. `sidework.errors` has a subclass for each reason; a newer server's reasons come as this."""

    reason: str
    code: grpc.StatusCode

    def __str__(self) -> str:
        return f"{self.reason}: {super().__str__()}"
