"""All that changes the behaviour of torch, or of Python's threads, processes and imports.

Importing these modules patches nothing. A patch goes in when it is first needed, and most then stay
for the life of the process: another library may have wrapped ours meanwhile, and a thread may be
inside it. Such a patch passes calls through wherever it has nothing to do.

module        what is patched             when                why                 undone
------------  --------------------------  ------------------  ------------------  ------------------
abandoning    ProcessGroup.               the first build     a build that was    never; it acts
              _set_group_name                                 given up must not   only on a thread
                                                              register its group  that builds
group_calls   c10d's rendezvous,          watching starts,    to see waits for    never
              _new_process_group_helper   once torch is       groups, the default
              and _update_default_pg;     imported            group come and go,
              DeviceMesh._setup_world_                        and the script's
              group_and_device                                own meshes
ending        the default group's entry   each join           to notice           when torch
              in torch's pg_map                               destroy_process_    destroys the group
                                                              group()
flattening    DeviceMesh.                 while a mesh's      torch would make a  as that ends;
              _init_process_groups        dims are flattened  group of its own    other threads
                                                                                  never see it
splitting     _get_split_source           the first build     only its members    never; it acts
                                                              build a group       only on a thread
                                                                                  that builds
              split_group                 the client makes a  torch refuses a     never
                                          world on NCCL       world that is not
                                                              bound to a device
graphs        CUDAGraph.capture_begin,    the first group on  NCCL can't destroy  never
              capture_end and reset       NCCL                a captured group
              the first two of those      the recorder is     a dump may spoil    never
                                          first dumped        a capture
waits         Work.wait                   its first step is   one ordered chain   never
                                          added               for all the steps
transfer_log  ProcessGroup.send, recv,    watching starts,    the flight recorder never
              recv_anysource; a wait step or with `traffic`   misses transfers
traffic       ProcessGroup.               Meshkeeper first    a recovery keeps    never; `forget`
              recv_anysource and          builds a default    only groups with    ends the counting
              monitored_barrier; kernels  group, or counts    no message under    for one group
              for functional transfers    on a group          way
failed_collectives  a wait step           with `traffic`      a Work doesn't say  never
                                                              whose it is
link_results  ProcessGroup's operations;  the first link      an aborted one      never; it acts
              a wait step; get_future and                     raises nothing      only on links
              is_completed
              c10d_logger._get_msg_dict   the first link      an old instance's   never
                                                              error must get out
saving        the code of torch.save      the client makes a  to refuse it after  never
                                          world, if torch has an abort
                                          NCCL
saves         torch.distributed.          the client makes a  a save must end     never
              checkpoint's saver, writer  default group, once with its generation
              and helper process          that is imported
lifetimes     Thread.start, ThreadPool-   the first attempt   to keep an old      never
              Executor.submit; a screen   or save; a thread   attempt's threads
              in `operations`             outlives it         off new groups
cache_keys    FxGraphHashDetails          attempts(), once    the caches on disk  never
                                          it is imported      ignore the rank
frameworks    the methods that start      likewise            a trainer keeps     never; it acts
              Hugging Face's and                              its first rank      only in an attempt
              Lightning's trainers
wrapping      nothing: others use it
interception  init_process_group,         audit() or share()  to see or answer    never
              destroy_process_group,      once torch is       each request for a
              _new_group_with_tag and     imported            group
              split_group
diversion     the code of a function: the with each of them   names imported      never
              four above, and those of                        earlier must lead
              `handle_controls`                               to us too
operations    a kernel for each c10d::    the first `listen`  to see operations,  never; `forget`
              operator                                        also from C++       removes a listener
failures      a wait step; a kernel for   sharing first       to raise the        never
              wait_tensor                 merges two groups   guard's reason
handle_names  ProcessGroup.group_name;    sharing joins a job meshes find a       never
              DeviceMesh's pickling and                       group by its name
              _stable_hash
handle_controls  what aborts, shuts down  likewise            one holder must not never
              or shrinks a group, or sets                     silently change the
              its timeout                                     others' backends
elastic_agent  the class of torchrun's    only in the agent   to start workers    after each call
              agent, and its              of `launch`         early, and follow
              start_processes                                 the coordinator
spawning      multiprocessing.spawn.      audit(), share() or spawned ranks must  never
              get_preparation_data        watching starts     inherit the choice;
                                                              children's stacks
importing     sys.meta_path, and the      one of those three, to patch torch      the finder goes
              loader of torch             before torch is     only after the      once torch is
                                          imported            script loads it     loaded

`spawning` and `importing` run before torch is loaded, so this file imports nothing.

Entering groups in torch's tables and taking them out changes torch's data, not its behaviour. That
is in `../groups.py`.
"""
