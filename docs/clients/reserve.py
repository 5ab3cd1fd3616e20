"""Reserves an estimate, does the work, and commits what it really cost.

Usage: python3 reserve.py ORG
"""

import json
import os
import sys
import urllib.error
import urllib.request
import uuid
from typing import Any

NODE = os.environ.get("QUOTAMESH_URL", "http://127.0.0.1:7400")


def post(path: str, body: dict[str, Any]) -> Any:
    request = urllib.request.Request(NODE + path, json.dumps(body).encode())
    try:
        with urllib.request.urlopen(request, timeout=10) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        # A refusal is an answer; any other status is a mistake or an outage.
        if error.code == 429:
            return json.load(error)
        raise RuntimeError(json.load(error)["detail"]) from None


def work() -> int:
    """Stands for your own work, and returns the tokens that it used."""
    return 640


def main(org: str) -> None:
    # A retry with the same request_id gets the same reservation.
    estimate = {"resource": "tokens", "labels": {"org": org}, "amount": 1000}
    reservation = post("/v1/reservations", {**estimate, "request_id": str(uuid.uuid4())})
    if not reservation["allowed"]:
        sys.exit(f"refused: {reservation['reason']}")
    path = f"/v1/reservations/{reservation['id']}"
    try:
        used = work()
    except BaseException:
        post(f"{path}/cancel", {})
        raise
    post(f"{path}/commit", {"amount": used})
    print(f"committed {used}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
