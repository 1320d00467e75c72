# A Ray cluster whose GPU workers scale from zero. See docs/scaling.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: raycluster
spec:
  rayVersion: "2.61.0"
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2  # It says when a request cannot be met. It needs KubeRay 1.4.
    idleTimeoutSeconds: 300  # Long enough for an evaluation to find the nodes that trained.
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # The job's driver runs here, and no worker does.
    template:
      spec:
        restartPolicy: Never
        containers:
          - name: ray-head
            image: &image keepbest:latest
            # The driver and the workers both use the store. Leave this out if the pods have an identity of their own.
            envFrom: &credentials [{secretRef: {name: keepbest-store}}]
            resources:
              requests: &head {cpu: "2", memory: 8Gi}
              limits: *head
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams:
        # Before a node exists, the autoscaler knows its GPU's type only from here.
        resources: '"{\"accelerator_type:A100\": 1}"'
      template:
        spec:
          restartPolicy: Never
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - name: ray-worker
              image: *image
              envFrom: *credentials
              resources:
                requests: &worker {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}
                limits: *worker
