"""The JobSet that `launch kubernetes` submits."""

import itertools

import pytest
import yaml

from tests import tiny
from tests.launch.commands import NASTY, PODS, TRAIN, assert_arrived

pytestmark = pytest.mark.usefixtures("corpus_in_bucket")
GPU_PODS = [*PODS, "--dry-run", "--gpus-per-host", 8]
PATCH = tiny.FIXTURES / "pod-patch.yaml"


def assert_all_fields_known(written, parsed):
    if isinstance(written, dict):
        for key, value in written.items():
            assert key in parsed, key
            assert_all_fields_known(value, parsed[key])
    elif isinstance(written, list):
        for pair in zip(written, parsed, strict=True):
            assert_all_fields_known(*pair)


@pytest.mark.parametrize(
    "hardware, limits",
    [
        (["--gpus-per-host", 8], {"nvidia.com/gpu": "8"}),
        (["--tpu", "tpu-v5-lite-podslice:4x4"], {"google.com/tpu": "4"}),
    ],
)
def test_the_jobset_fits_its_published_schema(bilm, hardware, limits):
    # These models are generated from JobSet's and Kubernetes' OpenAPI documents.
    from kubeflow_trainer_api.models import JobsetV1alpha2JobSetSpec

    options = "--hosts", 4, "--volume", "claim:/mnt", "--env", f"NOTE={NASTY}", "--queue", "lab"
    options += "--cpu", 32, "--memory", "200Gi", "--secret", "token", "--secret", "key:/keys"
    jobset = yaml.safe_load(bilm(*PODS, "--dry-run", *options, *hardware, *TRAIN).out)
    spec, on_tpus = jobset["spec"], "--tpu" in hardware
    assert_all_fields_known(spec, JobsetV1alpha2JobSetSpec.from_dict(spec).to_dict())
    assert jobset["metadata"]["labels"] == {"kueue.x-k8s.io/queue-name": "lab"}
    annotations = jobset["metadata"].get("annotations", {})
    assert ("alpha.jobset.sigs.k8s.io/exclusive-topology" in annotations) == on_tpus

    job = spec["replicatedJobs"][0]["template"]["spec"]
    (container,) = job["template"]["spec"]["containers"]
    requests = {"cpu": "32", "memory": "200Gi"}
    assert job["completions"] == 4
    assert container["resources"] == {"limits": limits, "requests": requests}
    assert container["envFrom"] == [{"secretRef": {"name": "token"}}]
    assert [x["mountPath"] for x in container["volumeMounts"]] == ["/dev/shm", "/mnt", "/keys"]
    variables = {variable["name"]: variable.get("value") for variable in container["env"]}
    assert variables["BILM_ACCELERATOR"] == ("tpu" if on_tpus else "gpu")
    assert variables["NOTE"] == NASTY.replace("$", "$$")
    assert not any("$" in argument.replace("$$", "") for argument in container["args"])
    assert_arrived([argument.replace("$$", "$") for argument in container["args"]])


def test_every_string_is_quoted(bilm):
    """kubectl reads YAML 1.1 otherwise than PyYAML, and would take these for other types."""
    values = "1e-3", "1234e56", "08", "y"
    printed = bilm(*GPU_PODS, *(f"--env=V{i}={x}" for i, x in enumerate(values)), *TRAIN).out
    tokens = itertools.pairwise(yaml.scan(printed))
    scalars = [
        token
        for before, token in tokens
        if isinstance(token, yaml.ScalarToken) and not isinstance(before, yaml.KeyToken)
    ]
    assert set(values) <= {token.value for token in scalars if token.style == '"'}
    assert all(x.value.isdecimal() or x.value == "true" for x in scalars if x.plain)


def pod_of(result):
    assert result.code == 0, result.err
    return yaml.safe_load(result.out)["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]


def test_a_patch_adds_to_the_pod(bilm):
    from kubeflow_trainer_api.models import IoK8sApiCoreV1PodTemplateSpec

    plain = pod_of(bilm(*GPU_PODS, *TRAIN))["spec"]
    pod = pod_of(bilm(*GPU_PODS, "--pod-patch", PATCH, *TRAIN))
    assert_all_fields_known(pod, IoK8sApiCoreV1PodTemplateSpec.from_dict(pod).to_dict())
    assert pod["metadata"] == {"annotations": {"gke-gcsfuse/volumes": "true"}}
    spec = pod["spec"]
    assert spec["nodeSelector"] == {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"}
    assert spec["priorityClassName"] == "training"
    assert spec["imagePullSecrets"] == [{"name": "registry-login"}]
    (container,) = spec["containers"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "8", "rdma/ib": 8}
    assert container["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}
    assert container["env"][:-1] == plain["containers"][0]["env"]
    assert container["env"][-1] == {"name": "NCCL_NET", "value": "IB"}
    assert_arrived([argument.replace("$$", "$") for argument in container["args"]])


def test_the_manuals_patch_is_the_one_that_is_tested():
    assert PATCH.read_text() in (tiny.FIXTURES.parents[1] / "docs/pods.md").read_text()


def test_a_later_patch_changes_and_removes(bilm, tmp_path):
    (tmp_path / "later.yaml").write_text("""
        spec:
          priorityClassName: null
          affinity: {nodeAffinity: null}
          terminationGracePeriodSeconds: 600
          tolerations: [{key: spot, operator: Exists}]
          containers:
            - {name: helper, image: h}
            - name: train
              command: [/opt/bin/bilm]
              env: [{name: NCCL_NET, value: Socket}]
              volumeMounts: [{name: shared-memory, mountPath: /scratch}]
    """)
    patches = "--pod-patch", PATCH, "--pod-patch", tmp_path / "later.yaml"
    spec = pod_of(bilm(*GPU_PODS, *patches, *TRAIN))["spec"]
    assert "priorityClassName" not in spec and spec["affinity"] == {}
    assert spec["terminationGracePeriodSeconds"] == 600
    assert [toleration["key"] for toleration in spec["tolerations"]] == ["nvidia.com/gpu", "spot"]
    train, helper = spec["containers"]
    assert helper == {"name": "helper", "image": "h"}
    assert train["command"] == ["/opt/bin/bilm"]
    assert [x["value"] for x in train["env"] if x["name"] == "NCCL_NET"] == ["Socket"]
    assert [x["mountPath"] for x in train["volumeMounts"]] == ["/dev/shm", "/scratch"]


def test_the_run_may_be_on_a_volume_that_a_patch_mounts(bilm, tmp_path):
    (tmp_path / "nfs.yaml").write_text("""
        spec:
          volumes: [{name: lab, nfs: {server: files, path: /lab}}]
          containers: [{name: train, volumeMounts: [{name: lab, mountPath: /lab}]}]
    """)
    command = *GPU_PODS, "--pod-patch", tmp_path / "nfs.yaml", *TRAIN
    assert bilm(*command, "--out", "/lab/run").code == 0
    bilm(*command, "--out", "/dev/shm/run").refuses("vanish with the pod")


@pytest.mark.parametrize(
    "patch, message",
    [
        ("", "should hold keys"),
        ("spec: [", "not valid YAML"),
        ("nodeSelector: {a: b}", "only `metadata` and `spec`"),
        ("spec: {template: {}}", "only `metadata` and `spec`"),
        ("spec: null", "container `train`"),
        ("spec: {containers: null}", "container `train`"),
        ("spec: {containers: {name: train}}", "spec.containers must be a list"),
        ("spec: {containers: [train]}", "spec.containers needs a `name`"),
        ("spec: {containers: [{name: main, resources: {}}]}", "`main` has no image"),
        ("spec: {containers: [{name: train, resources: 8}]}", "resources must be a mapping"),
        ("spec: {containers: [{name: train, env: [{name: A, value: 1}]}]}", "quotes"),
        ("spec: {containers: [{name: train, volumeMounts: [{name: a, mountPath: /a}]}]}", "`a`"),
        ("metadata: {annotations: {gke-gcsfuse/volumes: true}}", "quotes"),
        ("metadata: {labels: [a]}", "metadata.labels must be a mapping"),
        ("spec: {nodeSelector: {gpus: 8}}", "quotes"),
    ],
)
def test_a_mistaken_patch_is_refused(bilm, tmp_path, patch, message):
    (tmp_path / "patch.yaml").write_text(patch)
    result = bilm(*GPU_PODS, "--pod-patch", tmp_path / "patch.yaml", *TRAIN)
    result.refuses("patch.yaml", message)
