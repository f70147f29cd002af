"""Paddock on a control plane, set up by the steps of the operator's guide."""

import json
import shutil
from functools import cached_property

import httpx
from cryptography.fernet import Fernet

from tests.support.kubelet import CPU_IMAGE, IMAGE
from tests.support.platform import Platform, paddock, until
from tests.support.servers import ROOT

ADMIN_KEY = "the-operators-own-admin-key-0123456789"
PREFECT_LOGIN = "admin:prefect-secret-password"
GPU_CLASSES = {
    "l40s": {"name": "NVIDIA L40S", "memory_gb": 48, "slots": 1},
    "a6000": {"name": "NVIDIA RTX A6000", "memory_gb": 48, "slots": 1},
}


def prepare_namespace(plane, minio, namespace):
    def kubectl(*args):
        plane.kubectl("-n", namespace, *args)

    kubectl("create", "namespace", namespace)
    kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")
    keys = (f"--from-literal={name}={value}" for name, value in minio.keys.items())
    kubectl("create", "secret", "generic", "paddock-s3", *keys)
    said = {"endpoint": minio.url.removeprefix("http://"), "usehttps": 0, "region": "us-east-1"}
    notes = (f"serving.kserve.io/s3-{name}={value}" for name, value in said.items())
    kubectl("annotate", "secret", "paddock-s3", *notes)


class Cluster(Platform):
    BUCKET = "arena"

    def __init__(self, folder, kubelet, minio, postgres):
        self.home, self.kubelet, self.plane, self.minio = folder, kubelet, kubelet.plane, minio
        self.secrets = {
            "PADDOCK_DATABASE_URL": postgres.new_database(),
            "PADDOCK_ENCRYPTION_KEY": Fernet.generate_key().decode(),
            "PADDOCK_ADMIN_KEY": ADMIN_KEY,
            "PREFECT_API_AUTH_STRING": PREFECT_LOGIN,
        }
        self._prefect_database = postgres.new_database().replace("://", "+asyncpg://")
        self.settings = {
            "PADDOCK_IMAGE": IMAGE,
            "PADDOCK_CPU_IMAGE": CPU_IMAGE,
            "PADDOCK_CACHE_CLAIM": "paddock-cache",
            "PADDOCK_REPLICA_ENVIRONMENT": json.dumps({"TZ": "Asia/Tokyo"}),
            "PADDOCK_S3_BUCKET": self.BUCKET,
            "PADDOCK_S3_ENDPOINT": minio.url,
            "PADDOCK_GPU_CLASSES": json.dumps(GPU_CLASSES),
            "PADDOCK_JOB_TTL": "2",
            "PADDOCK_MIN_AWAKE": "1",
            "PADDOCK_LEADERBOARD_INTERVAL": "86400",
            "PADDOCK_RECONCILE_INTERVAL": "86400",
            "PADDOCK_PROFILE_MAX_CONCURRENCY": "1",
            "PADDOCK_SCORE_SAMPLES": "8",
        }

    def start(self):
        prepare_namespace(self.plane, self.minio, "paddock")
        own = {"PREFECT_SERVER_DATABASE_CONNECTION_URL": self._prefect_database}
        for name, values in (("paddock", self.secrets), ("paddock-prefect", own)):
            literals = (f"--from-literal={key}={value}" for key, value in values.items())
            self.kubectl("create", "secret", "generic", name, *literals)
        for name, gpu in GPU_CLASSES.items():
            self.plane.add_node(f"{name}-node", gpu["name"].replace(" ", "-"), gpus=1)

        deploy = shutil.copytree(ROOT / "deploy", self.home / "deploy")
        (deploy / "settings.env").write_text(
            "".join(f"{k}={v}\n" for k, v in self.settings.items())
        )
        self.kubectl("apply", "--validate=strict", "--warnings-as-errors", "-k", deploy)
        self.plane.add_volume("disk", "ReadWriteOnce", "paddock", "prefect")
        until(lambda: len(self.kubelet.running("api")) == 2 and self.kubelet.running("workers"))
        self.url, self.other_url = (f"http://{p.address}:8400" for p in self.kubelet.running("api"))
        self.http = self.client(ADMIN_KEY)
        return self

    def stop(self):
        self.kubectl("delete", "deployments", "--all")

    @cached_property
    def prefect(self):
        url = f"http://{self.kubelet.prefect_address}:4200/api"
        return httpx.Client(base_url=url, auth=tuple(PREFECT_LOGIN.split(":")), timeout=60)

    def kubectl(self, *args):
        return self.plane.kubectl("-n", "paddock", *args)

    def cli(self, *args, **options):
        return paddock(
            *args, home=self.home, PADDOCK_URL=self.url, PADDOCK_KEY=ADMIN_KEY, **options
        )

    def in_pod(self, *args):
        return self.kubelet.running("api")[0].execute("paddock", *map(str, args))

    def flow_pods(self, flow, name):
        """Every pod that has run the flow for the submission."""
        runs = {run["id"] for run in self.flow_runs(name) if run["name"] == f"{flow} {name}"}
        pods = list(self.kubelet.pods.values())
        return [
            p for p in pods if p.object["metadata"]["labels"].get("prefect.io/flow-run-id") in runs
        ]
