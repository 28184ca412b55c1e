"""The database and the object store of a stack in an existing cluster: the user's, or a trial's."""

import secrets
from collections.abc import Mapping

import pulumi
import pulumi_kubernetes as kubernetes
from pulumi_kubernetes.core import v1

from infra.component import Component, Scope
from infra.config.kubernetes import KubernetesConfig, ObjectStoreConfig, PostgresConfig
from infra.k8s.containers import (
    SCRATCH_DIR,
    UID,
    PodSettings,
    container,
    pod_spec,
    pod_template,
    secret_folder,
)
from infra.k8s.names import POSTGRES_PORT, Names, labels_of
from infra.k8s.secrets import Secret, add_trust

DeployedSecrets = Mapping[str, Mapping[str, str]]
"""The values of the platform's Secrets that exist in the cluster, by the Secret's label."""

TRIAL_OBJECTS_PORT = 9000

_SYSTEM_CAS = "/etc/ssl/certs/ca-certificates.crt"
_TRIAL_NAME = "fireyard"  # The trial's user, database and bucket, as in hostimage/trial/.


class Storage(Component):
    """The Secrets that give access to the platform's data, and a trial's servers."""

    def __init__(
        self,
        scope: Scope,
        config: KubernetesConfig,
        deployed: DeployedSecrets,
        after: list[pulumi.Resource],
        provider: pulumi.ProviderResource | None,
    ) -> None:
        super().__init__(scope, "storage", after, provider)
        self._names, self._trial = Names(config.namespace), config.trial
        self._deployed = deployed
        store = config.object_store
        database = self._use_database(config.database) if config.database else self._run_database()
        objects = self._use_object_store(store) if store else self._run_object_store()
        self.for_migration = database | objects

        if given := config.master_key:
            keys = {"master-key": given.get_secret_value()}
            master = Secret(self, "master-key", config.namespace, keys)
        else:
            master = self._generated("master-key", {"master-key": secrets.token_hex(32)})
        self.for_control = self.for_migration | PodSettings(
            {"FIREYARD_MASTER_KEY_FILE": f"{secret_folder('master-key')}/master-key"},
            {"master-key": master.name},
        )

        self.for_workers = PodSettings()
        if store and store.ca_certificates:
            # OpenSSL still reads the system's folder of CAs, so this adds to the public CAs.
            self.for_workers = add_trust(
                self,
                "objects-ca",
                self._names.host_namespace,
                store.ca_certificates,
                "SSL_CERT_FILE",
            )
        self.register_outputs({})

    def _generated(self, name: str, new_values: Mapping[str, str]) -> Secret:
        """Declare a Secret that stored data depends on. Its values outlive Pulumi's state."""
        values = self._deployed.get(name, new_values)
        return Secret(self, name, self._names.namespace, values, is_random=True)

    def _use_database(self, config: PostgresConfig) -> PodSettings:
        namespace = self._names.namespace
        login = Secret(
            self, "database", namespace, {"password": config.password.get_secret_value()}
        )
        address = f"{config.user}@{config.host}:{config.port}/{config.name}"
        settings = PodSettings(
            {
                "FIREYARD_DATABASE_URL": f"postgresql://{address}?sslmode={config.ssl_mode}",
                "PGPASSWORD": login["password"],
            }
        )
        if config.ca_certificates:
            cas = config.ca_certificates
            return settings | add_trust(self, "database-ca", namespace, cas, "PGSSLROOTCERT")
        return settings | ({"PGSSLROOTCERT": _SYSTEM_CAS} if "verify" in config.ssl_mode else {})

    def _use_object_store(self, config: ObjectStoreConfig) -> PodSettings:
        namespace = self._names.namespace
        keys = {
            "access-key-id": config.access_key_id.get_secret_value(),
            "secret-access-key": config.secret_access_key.get_secret_value(),
        }
        login = Secret(self, "object-store", namespace, keys)
        settings = _s3_settings(config.endpoint, config.bucket, config.region, login)
        if cas := config.ca_certificates:
            settings |= add_trust(self, "objects-ca", namespace, cas, "AWS_CA_BUNDLE")
        return settings

    def _run_database(self) -> PodSettings:
        password = {"password": secrets.token_hex(24)}
        login = self._generated("trial-database", password)
        settings = PodSettings({"PGPASSWORD": login["password"]})
        host = self._add_server("database", POSTGRES_PORT, self._trial.database_gib, settings)
        url = f"postgresql://{_TRIAL_NAME}@{host}/{_TRIAL_NAME}?sslmode=disable"
        return settings | {"FIREYARD_DATABASE_URL": url}

    def _run_object_store(self) -> PodSettings:
        keys = {"access-key-id": _TRIAL_NAME, "secret-access-key": secrets.token_hex(20)}
        login = self._generated("trial-objects", keys)
        settings = PodSettings(
            {
                "MINIO_ROOT_USER": login["access-key-id"],
                "MINIO_ROOT_PASSWORD": login["secret-access-key"],
            }
        )
        host = self._add_server("objects", TRIAL_OBJECTS_PORT, self._trial.objects_gib, settings)
        return _s3_settings(f"http://{host}", _TRIAL_NAME, "us-east-1", login)

    def _add_server(self, app: str, port: int, gib: int, settings: PodSettings) -> str:
        """Declare one of the trial's servers, and return its `host:port`."""
        metadata: kubernetes.meta.v1.ObjectMetaArgsDict = {
            "name": app,
            "namespace": self._names.namespace,
        }
        claim: v1.PersistentVolumeClaimSpecArgsDict = {
            "access_modes": ["ReadWriteOnce"],
            "storage_class_name": self._trial.storage_class,
            "resources": {"requests": {"storage": f"{gib}Gi"}},
        }
        server = kubernetes.apps.v1.StatefulSet(
            app,
            metadata=metadata,
            spec={
                "replicas": 1,
                "service_name": app,
                "selector": {"match_labels": labels_of(app)},
                "template": self._server_pod(app, port, settings),
                "volume_claim_templates": [{"metadata": {"name": "data"}, "spec": claim}],
            },
            opts=self.child(),
        )
        kubernetes.core.v1.Service(
            app,
            metadata=metadata,
            spec={"selector": labels_of(app), "ports": [{"port": port}]},
            opts=self.child([server]),
        )
        return f"{self._names.service_host(app)}:{port}"

    def _server_pod(self, app: str, port: int, settings: PodSettings) -> v1.PodTemplateSpecArgsDict:
        mounts: list[v1.VolumeMountArgsDict] = [
            {"name": "data", "mount_path": "/data"},
            {"name": "scratch", "mount_path": SCRATCH_DIR},
        ]
        main = container(app, str(self._trial.image), [f"run-{app}"], settings, mounts)
        main |= {
            "resources": {
                "requests": {"cpu": "100m", "memory": "256Mi"},
                "limits": {"memory": "2Gi"},
            },
            "readiness_probe": {"tcp_socket": {"port": port}, "period_seconds": 5},
        }
        spec = pod_spec(app, main, settings, [{"name": "scratch", "empty_dir": {}}])
        # A drain needs the database and the object store, so they keep off hosts if they can.
        not_a_host: v1.NodeSelectorTermArgsDict = {
            "match_expressions": [{"key": self._names.group_label, "operator": "DoesNotExist"}]
        }
        spec |= {
            "security_context": {"fs_group": UID, "fs_group_change_policy": "OnRootMismatch"},
            "affinity": {
                "node_affinity": {
                    "preferred_during_scheduling_ignored_during_execution": [
                        {"weight": 100, "preference": not_a_host}
                    ]
                }
            },
        }
        return pod_template(app, spec)


def _s3_settings(endpoint: str, bucket: str, region: str, login: Secret) -> PodSettings:
    return PodSettings(
        {
            "FIREYARD_OBJECT_STORE": f"s3://{bucket}",
            "AWS_ENDPOINT_URL_S3": endpoint,
            "AWS_DEFAULT_REGION": region,
            "AWS_ACCESS_KEY_ID": login["access-key-id"],
            "AWS_SECRET_ACCESS_KEY": login["secret-access-key"],
        }
    )
