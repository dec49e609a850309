# `bilm launch kubernetes` fills in the names, the image, the command and the hardware.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata: {}
spec:
  failurePolicy:
    rules:
      - name: finalExitCode
        action: FailJobSet
        onJobFailureReasons: [PodFailurePolicy]
  network:
    enableDNSHostnames: true
    publishNotReadyAddresses: true
  replicatedJobs:
    - name: workers
      replicas: 1
      template:
        spec:
          completionMode: Indexed
          backoffLimit: 0 # one failed pod restarts them all
          podFailurePolicy:
            rules:
              # Bad input, divergence, a missed target and Ctrl-C are never restarted.
              - action: FailJob
                onExitCodes: {containerName: train, operator: In, values: [2, 3, 4, 130]}
          template:
            spec:
              restartPolicy: Never
              terminationGracePeriodSeconds: 120 # time to save after SIGTERM
              volumes:
                - name: shared-memory
                  emptyDir: {medium: Memory}
              containers:
                - name: train
                  command: [bilm]
                  volumeMounts:
                    - {name: shared-memory, mountPath: /dev/shm}
                  env:
                    - name: BILM_PROCESS
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
