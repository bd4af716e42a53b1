// `n` holds every result quoted here; text_numbers.py works them out from the tables.
#let n = json(bytes(sys.inputs.numbers))
#let faults = json(bytes(sys.inputs.faults))
#let title = "Writing and verifying GPU attention kernels without a GPU"
#set document(title: title, date: none)
#set page(paper: "us-letter", margin: (x: 0.85in, y: 0.8in), numbering: "1")
#set text(size: 10pt)
#set par(justify: true)
#set heading(numbering: "1")
#show heading: set text(size: 11.5pt)
#show figure.caption: it => block(align(left, text(size: 8.5pt, it)))
#let plot(file, caption) = figure(image("figures/" + file + ".png", width: 100%), caption: caption)
#let measured = [*Measured* on #n.cpu]
#let simulated = [*Simulated*]

#align(center)[
  #text(size: 17pt, weight: "bold", title)

  The Batchline project
]

#block(inset: (x: 0.4in))[
  *Abstract.*
  #if n.gpu != "" [On #n.gpu, our Triton attention kernels run at #n.gpu_speed times the speed of the best peer's.]
  Many of a GPU kernel's faults can be found on a machine that has no GPU. We wrote attention kernels for
  LLM inference with three tools: a tracer in Triton's interpreter, an emulator that runs the compiled PTX, and a reader of
  the machine code. Of #n.faults faults that we planted in our kernels, the three catch #n.interpreter_caught,
  #n.emulator_caught and #n.machine_code_caught, and together #n.faults_caught. We used them to write a
  warp-specialised Hopper kernel and a latent-attention kernel. Their counts also give a floor on time. None of
  #n.floor_timings published H100 timings beats it, but the median timing is #n.floor_median times as long, so counts
  bound a kernel's speed and do not predict it.
  #if n.gpu == "" [*We ran nothing on a GPU*, so the speed of our kernels is unknown.]
  A second part uses the engine around these kernels to study batching. Continuous batching gives #n.sim_gain_static
  times the throughput of padded static batching for Llama-3-70B simulated on 8 H100s, and #n.sim_gain_unpadded times
  that of static batching without padding.
]

#let part(title) = block(above: 1.6em, below: 1em, sticky: true, text(size: 13pt, weight: "bold", title))
#let kernel_results = [
#plot("7_kernels")[Left, *measured* in Triton's interpreter against float64. Next, *counted* there with an
  H100’s tiles, worst case; not a timing. Then #measured: the Numba backend against the better of padded and
  per-sequence SDPA over the same cache, median and range of 7 runs.
  #if n.gpu == "" [There is no GPU panel, because no GPU result exists.] else [Last, *measured* on #n.gpu.]] <kernels>
]

#part[Part I. Kernels without a GPU]

#if n.gpu != "" [
  = The kernels on a GPU

  Measured on #n.gpu, our kernels run at #n.gpu_speed times the best peer's speed (@kernels). The counts that follow do
  not use these timings, and the engine's GPU results remain simulated.

  #kernel_results
]

= Three tools

A GPU is scarce, and it is a poor debugger: a race or a stray read usually gives the right answer there. Batchline's
kernels for ragged prefill, chunked prefill and paged decode were written on machines without one. Triton [9] makes
that possible, since it has an interpreter and can compile for a GPU that is absent. We built three tools on it.

*The interpreter* runs a kernel's Python source, one program at a time. Our tracer records each load, store and product.
It fails on an access outside a tensor, an output left unwritten, a false hint of alignment, or an address that one
program writes and another touches. It also counts bytes and FLOPs, and deals the programs out to an H100’s 132
multiprocessors (SMs) to find their _balance_, the mean load over the largest. It knows nothing of threads or shared
memory, and it cannot run Gluon, Triton's lower-level language.

*The emulator* compiles each launch as for an A100 or an H100, and executes the PTX with a program's threads as the lanes
of arrays. That includes the layouts, asynchronous copies, mbarriers and matrix instructions. It finds races from the
order that barriers and waits guarantee, so a missing one fails even when the output is right. It also counts memory
sectors and bank conflicts. It has never been compared with a GPU, so it may share our misreadings of PTX.

*The machine code* is what the assembler makes of that PTX. We disassemble it and find the hot loop, which is the backward
branch that holds the matrix instructions and no mask. It shows register spills, whether copies are pipelined, and
whether the exponentials of softmax issue while a matrix product is in flight.

In the first two, caches hold NaN in every unused slot, and results are compared with float64.

= What each tool catches

We wrote #n.faults edits that a kernel's author could make, and planted each alone in a copy of our kernels (@faults). All
the faults of one kernel meet the same one or two small cases. A tool catches a fault if a case fails, or if one of its
counts is a tenth worse than the sound kernel's. We chose the faults knowing the tools, so the table shows which kinds each
can see, and not how common they are.

#let mark(said) = if said == "" [] else if said == "cannot run" { text(fill: gray)[n/a] } else [#sym.checkmark]
#figure(
  text(size: 8.5pt, table(
    columns: 6,
    align: (left, left, left, center, center, center),
    stroke: (_, y) => if y == 0 or y == faults.len() or faults.at(y).kind != faults.at(y - 1).kind { (bottom: 0.4pt + gray) },
    inset: (x: 5pt, y: 2.5pt),
    table.header[*Kind*][*Kernel*][*Fault*][*Interpreter*][*Emulator*][*Machine code*],
    ..faults.map(it => (it.kind, it.kernel, it.fault, mark(it.interpreter), mark(it.emulator), mark(it.machine_code))).flatten(),
  )),
  caption: [Planted faults, and the tools that catch them, for sm_90. The Hopper kernel is in Gluon, which the interpreter
    cannot run. The machine code notices the two faults of ordering only by side effects, such as a spill.],
) <faults>

No tool replaces another: #n.interpreter_alone faults are caught by the interpreter alone, #n.emulator_alone by the emulator
alone, and #n.machine_code_alone by the machine code alone. What all three miss shows their limits. The merge's fault shows only when a sequence's largest scores lie past its
sixteenth split, which these cases did not reach: a run checks only its own inputs. The planner without its barrier is still right as
compiled, because a reduction nearby brings barriers of its own, but another compiler need not put them there. And no tool sees that
the Hopper kernel's two halves no longer take turns. That fault counts as caught only because it also happens to cause a spill.

For a test of the emulator in which we chose no fault, we removed each barrier, wait and fence from the PTX of the three
portable kernels, one at a time. It caught #n.removals_caught of #n.removals removals. In the others, Triton had
synchronised more than the kernel needs.

= Two cases

*Prefill on Hopper.* Plain Triton waits for each matrix product before it starts the softmax: in our portable kernel's
machine code, #n.portable_overlap of the exponentials issue under a product. FlashAttention-3 [12] owes its speed to
overlapping the two, so we wrote that design in Gluon. One warpgroup copies keys and values into a ring of buffers, and
two others take turns at the tensor cores. Only the emulator can run it, and it checks every hand-over between the three.
Only the machine code can show whether the overlap survives, because the assembler is free to move a wait ahead of the
exponentials, and does so unless another wait stands between them. In the kernel as it stands, #n.hopper_overlap of the
exponentials issue under a product, and a warp issues #n.hopper_loop instructions for a tile where the portable kernel
issues #n.portable_loop, apart from those of the copying warps.

*Latent decode.* DeepSeek's attention caches one entry of 576 numbers for each token, which all heads share as both key and
value. Its queries and partial results are large, so splitting a sequence across SMs costs far more traffic than in
plain decode. So all keys are laid end to end and cut into one equal share for each SM, which makes the fewest cuts. On three uneven
batches the tracer counts a balance of #n.latent_balance, for #n.latent_bytes times the least possible bytes. At 128
heads the machine code's loop has #n.latent_spills spills. The emulator confirms that each entry is
loaded once.

= Counts against measured times

The emulator can also follow only the instructions that addresses and branches depend on, which is quick enough for a batch
that fills a GPU. With the machine code and the data sheet, that gives the least time that memory, the tensor cores, the
exponentials, instruction issue and shared memory each need. The largest is a _floor_, in which nothing is fitted.
To test it we need times that others measured. aiconfigurator [6] publishes #n.floor_timings H100 timings of SGLang's Triton
attention kernels, and we counted those kernels from their source (@counts).

#plot("0_without_a_gpu")[Left: times that others *measured*, over our *counted* floor and over a roofline from shapes alone.
  A line runs from the least ratio to the 90th percentile, with a dot at the median. Right, *counted* in the interpreter,
  and not a timing: 32:8 heads of size 128, beside the Triton kernel of vLLM 0.35.0 [10].] <counts>

No timing beats its floor. The nearest is #n.floor_least times it, and the median #n.floor_median times, against
#n.roofline_median for the roofline. The floor ranks the timings well, with a Spearman correlation of #n.floor_spearman to
the roofline's #n.roofline_spearman. But of the pairs of timings that differ by 1.1 to 2 times, it orders only
#n.floor_close rightly, and #n.floor_close_long among those of 100 µs or more; chance would order half. So a floor above a
peer's measured time proves a kernel slower, and two close floors prove nothing.

Our own counts should be read in that light. On skewed batches our decode has a balance of #n.balance, and moves at most
#n.decode_bytes times the least bytes. vLLM's kernel has #n.vllm_lone_balance on a lone long sequence, and #n.vllm_balance
on the others. That is one peer, and balance is counted by nearly the model that our planner optimises, so the comparison
favours us. vLLM's kernel is reported to match FlashAttention-3 end to end at batch 1 [10].

#if n.gpu == "" { kernel_results }

The largest errors of the three portable kernels are #n.error_ratio times those of plain PyTorch in the same dtype
(@kernels). The measured results below use the CPU backend, whose decode reads the paged cache at #n.decode_bandwidth of the
machine's bandwidth.

#part[Part II. What batching buys]

= Method <sim>

A language model produces one token per step for each sequence in its batch. _Static_ batching waits for a full batch, and
_dynamic_ batching for a full batch or 50 ms. Both pad prompts to the longest, keep computing finished rows, and return
results when the batch drains. _Continuous_ batching [1] remakes the batch at every step, usually over a paged KV cache [2]
and with prompts cut into chunks [3]. In Batchline all three are settings of one scheduler (@timelines).

#plot("1_timelines")[#measured: who holds which of 8 slots, in one run of 20 requests per policy. Shades alternate between
  requests. Grey steps are computed and thrown away.] <timelines>

_Measured_ results run SmolLM2-135M in float32 on two shared CPU cores. Error bars are the standard deviation of three
repeats, whose median is #n.repeat_spread of the throughput. The repeats run back to back, so the bars miss the machine's slower
drift, which can be larger. _Simulated_ results are one draw of the workload, run by the same
scheduler on a virtual clock, with step times from a cost model of vLLM's kernels. They plan each step while the one before
runs, which is the mode that we validated: on #n.ttft_runs published runs, the median error is #n.known_error_median in TPOT
and #n.error_ttft in TTFT (@validation).

Time to first token (TTFT) starts at a request's arrival. Inter-token latency (ITL) pools every gap between tokens, and so
shows stalls; time per output token (TPOT) averages a request's gaps. Capacity is the highest arrival rate that meets a
latency limit with a bounded queue. The `heavy_tail` workload has Gamma prompts (mean 512 tokens) and Pareto outputs (mean 256);
on the CPU the means are 48 and 16. Policies are compared at their best, over the same grid of batch and chunk sizes.

= Static against continuous batching

#plot("2_load")[Top, #measured: Poisson arrivals, 8 slots, 24 requests. Bottom, #simulated: Llama-3-70B on 8 H100s, with
  `heavy_tail` in a closed loop. There static and dynamic batching coincide.] <load>

On the CPU, with all requests waiting, continuous batching has #n.cpu_gain_tuned times the throughput of padded static batching.
In the simulation the ratio is #n.sim_gain_static, from 10 to 120 clients (@load). A static batcher need not pad, though. Against one that
pads nothing and lets finished rows leave, the ratio falls from #n.unpadded_light at the lightest load to #n.unpadded_heavy at the heaviest.
Mean latency is #n.sim_mean_gain times lower than the padded baseline's. P99 latency is not lower in a closed loop, where the ratio is
#n.sim_p99_gain, and the unpadded baseline's is the lowest. The longest outputs need as many steps under any policy, and a full batch makes each
step slower.

#plot("3_gain")[#simulated: Llama-3-8B on an H100. Left and middle: changes added one at a time, on `heavy_tail` with 128
  clients. Right: equal prompts, log-normal outputs of mean 128, 64 clients.] <gain>

@gain makes the change one part at a time. Dropping padding gives #sym.times#n.gain_no_padding, and admitting a new request into
a freed slot gives #sym.times#n.gain_admission. Paging gives #sym.times#n.gain_paging, because reserving 8,192 tokens for each
request leaves room for only #n.reserved_seqs. Chunking gives #sym.times#n.gain_chunking, and takes P99 ITL from
#n.itl_unchunked to #n.itl_chunked ms. The gain comes from unequal lengths. With equal outputs the ratio is #n.variance_none,
and when their standard deviation equals their mean it is #n.variance_one.

= Three settings

#plot("4_chunks")[Top, #measured, in a closed loop. Bottom, #simulated: Poisson arrivals at 5 and 15 requests/s for prompts of
  mean 1k tokens, and 0.6 and 1.8 for 8k.] <chunks>

*Chunk size* trades TTFT for ITL, since each extra step of a prompt reads the weights again (@chunks). Against no chunking,
median TTFT under load is multiplied by #n.ttft_512_heavy with chunks of 512, and P99 ITL for long prompts falls from
#n.long_itl_off to #n.long_itl_512 ms. A full step of $c$ tokens takes about $d + p c$, so the largest $c <= (L - d) \/ p$
suits an ITL limit $L$. From one latency curve we fit $d$ = #n.rule_fixed ms and $p$ = #n.rule_per_token µs, and the rule picks
#n.rule_strict for 30 ms and #n.rule_loose for 100 ms. In four separate capacity searches, those choices reach #n.rule_share of the
best capacity on the grid.

#plot("5_blocks")[Left and right, #simulated: Llama-3-8B with a shared prefix of 200 tokens; and on an A100 with a pool of
  16,000 tokens. Middle, #measured: decode of 64 sequences of 1,024 tokens, median and range of 7 runs.] <blocks>

*Block size* matters for memory. A request wastes half a block, and only whole blocks are shared (@blocks). Blocks of 16
waste #n.waste_16 of the allocated slots and find #n.hits_16 of the prompt tokens in the cache. Blocks of 256 waste #n.waste_256
and, being longer than the shared prefix, find #n.hits_256.

#plot("6_batch_size")[Left, #measured, with all requests sent at once. Middle and right, #simulated: `heavy_tail`, with
  `max_num_seqs` from 4 to 256 along each curve. Crosses mark runs in which the KV pool filled.] <batch>

*`max_num_seqs`* trades TPOT for throughput until the pool fills, which on an RTX 4090 happens by #n.memory_limit_seqs (@batch).
The largest setting gives #n.past_limit times the throughput at that limit. An FP8 cache moves the limit, and gives
#n.fp8_cache_gain times the peak.

= Real traffic, routers and sparse decode

#plot("9_traces")[#simulated: Llama-3-8B, with chunk sizes written along one curve. Left: the first 2,000 requests of the Azure
  conversation trace [4] at twice their rate, on one H100. Right: all #n.mooncake_requests requests of the Mooncake trace [5] as
  recorded, on 8 H200s with an FP8 cache and prefix caching.] <traces>

On real traces the chunk size moves a setting along the same front (@traces). For Azure, with P99 limits of 1~s on TTFT and
50~ms on ITL, #n.azure_meeting settings qualify, and the best has chunks of #n.azure_chunk_size tokens. Mooncake's prompts are ten times as
long, and repeat. Blocks of 256 find #n.mooncake_hits_small of its prompt tokens in the cache, and blocks of 2,048 find
#n.mooncake_hits_large.

#plot("routers")[#simulated: the whole Mooncake trace on replicas of Llama-3-8B, each with one H200 and an FP8 cache of its own.
  No measurement on a GPU checks the routers.] <routers>

Replicas divide that cache, so the router decides how much of it is found (@routers). Round robin finds #n.hits_round_robin of the
prompt tokens. A router that remembers which prefixes it sent where finds #n.hits_prefix. Choosing the least loaded replica
instead makes the median TTFT #n.router_median times as long. For the P99 that ratio is only #n.router_p99.

#plot("sparse")[*Measured*: SmolLM2-135M on one text of 768 tokens, and on eight codes that are hidden in another. Each decode reads
  4, 8, 16 or 32 blocks of 16 tokens. The bytes include the rule's own summaries.] <sparse>

A sparse decode reads only some blocks of its context. We compare Quest [16], which bounds each block's scores, with reading the first
and the newest blocks (@sparse). At 16 blocks Quest reads #n.quest_16_bytes of the bytes, and perplexity rises by
#n.quest_16_perplexity, against #n.recent_16_perplexity. At 8 blocks it rises by only #n.quest_8_perplexity, yet retrieval falls from
#n.exact_codes to #n.quest_8_codes, so perplexity alone would mislead. The model is small and the sample is coarse.

= Related work

*Checking kernels.* GPUVerify [19] proves CUDA and OpenCL kernels free of races for all inputs, which our tools cannot.
Triton-Viz [20] is the closest to our tracer: it counts bytes and checks bounds in the same interpreter, and lists a race
detector. We add the compiled kernel, both as PTX that runs and as machine code.

*Kernels.* Ours follow FlashAttention [11] in tiling the softmax, and Flash-Decoding [13] in splitting the keys. FlashInfer [14]
balances uneven batches with a plan that suits CUDA graphs, and, like Hydragen [15], attends to shared prefixes once.
POD-Attention [17] places prefill and decode on the same SM, and tree masks come from SpecInfer [18]. All were timed on GPUs.

*Batching.* Orca [1], vLLM [2] and Sarathi-Serve [3] each report a whole system against another; we make their ideas settings of one
scheduler. Vidur [21] simulates from profiles of each model's operators, and aiconfigurator [6] composes measured operators. Our
simulator runs the engine's real scheduler. Small engines [22] show that such a scheduler can be short enough to read.

#heading(numbering: none)[References]
#set text(size: 8.5pt)
#set par(justify: false)
#enum(
  numbering: "[1]",
  [Yu et al. Orca: A Distributed Serving System for Transformer-Based Generative Models. OSDI 2022.],
  [Kwon et al. Efficient Memory Management for Large Language Model Serving with PagedAttention. SOSP 2023.],
  [Agrawal et al. Taming Throughput-Latency Tradeoff in LLM Inference with Sarathi-Serve. OSDI 2024. ShareGPT lengths from microsoft/sarathi-serve (Apache-2.0).],
  [Azure/AzurePublicDataset (CC-BY-4.0), the data of Patel et al., Splitwise, ISCA 2024.],
  [kvcache-ai/Mooncake (Apache-2.0), the data of Qin et al., FAST 2025.],
  [ai-dynamo/aiconfigurator (Apache-2.0); Xu et al., arXiv:2601.06288, 2026.],
  [argonne-lcf/LLM-Inference-Bench (BSD-3-Clause).],
  [casys-kaist/LLMServingSim (MIT).],
  [triton-lang/triton, version 3.7.1.],
  [Ringlein et al. The Anatomy of a Triton Attention Kernel. arXiv:2511.11581, 2025.],
  [Dao et al. FlashAttention. NeurIPS 2022. Dao. FlashAttention-2. ICLR 2024.],
  [Shah et al. FlashAttention-3: Fast and Accurate Attention with Asynchrony and Low-precision. NeurIPS 2024.],
  [Dao et al. Flash-Decoding for long-context inference. Blog post, 2023.],
  [Ye et al. FlashInfer: Efficient and Customizable Attention Engine for LLM Inference Serving. MLSys 2025; and its blog post on cascade inference, 2024.],
  [Juravsky et al. Hydragen: High-Throughput LLM Inference with Shared Prefixes. arXiv:2402.05099, 2024.],
  [Tang et al. Quest: Query-Aware Sparsity for Efficient Long-Context LLM Inference. ICML 2024.],
  [Kamath et al. POD-Attention: Unlocking Full Prefill-Decode Overlap for Faster LLM Inference. ASPLOS 2025.],
  [Miao et al. SpecInfer: Accelerating Large Language Model Serving with Tree-based Speculative Inference and Verification. ASPLOS 2024.],
  [Betts et al. GPUVerify: a Verifier for GPU Kernels. OOPSLA 2012.],
  [Ramesh et al. Triton-Viz: Visualizing GPU Programming in AI Courses. SIGCSE TS 2025. The tool is now TileLens.],
  [Agrawal et al. Vidur: A Large-Scale Simulation Framework for LLM Inference. MLSys 2024.],
  [GeeeekExplorer/nano-vllm; sgl-project/mini-sglang; ScalingIntelligence/tokasaurus; pytorch-labs/gpt-fast.],
)
*What we read.* The evaluations of [1] to [3], in text copies without their plots; every figure quoted from them is in
that text. Of [17], the section on its motivation. Of [11] to [16], [18], [19], [21] and the
paper in [6], abstracts or excerpts. Of [20] and [22], the READMEs. We compiled and traced the kernel of [10], but could not reach its
paper: its result against FlashAttention-3 is second-hand.

#set text(size: 10pt)
#set par(justify: true)
#counter(heading).update(0)
#set heading(numbering: "A", supplement: [Appendix])
#part[Appendix]

= How far the simulator can be trusted <validation>

#plot("8_simulator")[*Simulated* against others' measurements. Left: H100, H200 and B200 results from aiconfigurator [6] and
  LLM-Inference-Bench [7]. Middle and right: a vLLM run recorded by LLMServingSim [8], in 4 s means.] <errors>

Each operator's time is a smooth roofline fitted to published kernel timings [6, 8]. An engine's overheads, none of them per model,
are fitted to end-to-end runs of six models on three GPUs. The #n.ttft_runs runs whose protocol is known are all of vLLM with overlapped
steps, and of two models. With the model left out of the fit, their TPOT errs by #n.known_error_median at the median and
#n.known_error_p90 at the 90th percentile. The median TTFT error is #n.error_ttft, or #n.gpu_error_ttft with the GPU left out. Over all
#n.tpot_runs runs of three engines, TPOT errs by #n.model_error and #n.error_p90 (@errors), or by #n.gpu_error and #n.gpu_error_p90 with the GPU
left out. Those brackets are 95% intervals that resample groups of runs. On vLLM without overlap the median is #n.serial_error. The
fits still see the GPU's kernel timings, and the model's form was chosen with all runs in view. Replaying a run that fills an RTX 4090’s
pool, which no fit saw, gives #n.replay_tpot in mean TPOT and #n.replay_ttft in mean TTFT.

No measurement checks the simulator end to end on an A100, under static or dynamic batching, or with chunks of another size than 8,192 on
those three GPUs. Read Part II's figures as comparisons.

= The CPU engine beside its peers

#plot("cpu_peers")[*Measured* on two cores of a Xeon at 2.0 GHz: 32 requests, with 16 sequences and 256 tokens a step; the median
  and range of three turns. Beside each name is how many outputs equal transformers' in float32.] <peers>

With every output exact, our engine has #n.over_exact times the speed of OpenVINO GenAI's exact mode and #n.over_llama
times llama.cpp's (@peers); brackets here are the range of the turns. In bfloat16 it has #n.over_llama_bfloat16 times
the speed of llama.cpp's bfloat16, and #n.over_defaults times that of OpenVINO's defaults, which keep
#n.equal_defaults outputs exact to our #n.equal_our_bfloat16.
#if n.over_bfloat16 == "" [This CPU has no bfloat16 instructions, so OpenVINO's bfloat16 is left out, and on one that
  has them the last two ratios may be quite different.] else [Over OpenVINO's bfloat16 the ratio is #n.over_bfloat16.]

= Ten claims about batching

The first seven are claims in circulation, for which we know no primary source, so they test folklore and no one's work. The last three
come from papers whose hardware and models we could only approximate. Figures are simulated unless marked as measured. Claim 5 counts steps
without overlap.

#[
#set text(size: 8.5pt)
#set par(justify: false)
#table(
  columns: (auto, 1fr, 1.15fr, 0.85fr, 0.8fr),
  stroke: (x: none, y: 0.4pt + gray),
  inset: 4pt,
  table.header[][*Claim*][*Our figure*][*Conditions*][*Verdict*],
  [1], [2 to 4 times static batching's throughput, and much lower P99 latency.],
  [#n.sim_gain_static times; #n.cpu_gain_tuned measured; #n.variance_none with equal lengths. The ratio of P99 latencies is #n.sim_p99_gain in a closed loop, and #n.cpu_p99_gain measured in an open one.],
  [70B on 8 H100s; 135M on a CPU; 8B for equal lengths.],
  [*Holds only when* lengths vary and the load saturates; P99 only with open arrivals.],

  [2], [3.8 times dynamic batching (310 to 1,180 tokens/s), and TTFT from 1.4 s to 185 ms.],
  [#n.sim_gain_dynamic times: #n.dynamic_tokens against #n.continuous_tokens tokens/s. Median TTFT #n.dynamic_ttft_s s against #n.continuous_ttft_s s.],
  [70B on 8 H100s, `heavy_tail`, 10 to 120 clients.],
  [*Holds only when* read as a rough ratio; the absolute figures depend on the load.],

  [3], [Request-level slot efficiency falls below 25%, and utilisation is 10 to 30%.],
  [Slot efficiency #n.static_efficiency. At 120 clients: slots #n.dynamic_slot_occupancy, bandwidth #n.dynamic_bandwidth_utilisation, FLOPs #n.dynamic_flop_utilisation.],
  [As 2. A mean of 256 under a cap of 1,024 puts the floor at 25%.],
  [*Holds only when* tails are longer, and utilisation means bandwidth.],

  [4], [Tensor-core saturation rises from 28% to 93%.],
  [FLOP utilisation from #n.dynamic_flop_utilisation to #n.continuous_flop_utilisation\; 1,180 tokens/s needs only #n.claimed_flops. Slot occupancy from #n.dynamic_slot_occupancy to #n.continuous_slot_occupancy.],
  [As 2, at 120 clients; prompts' FLOPs included.],
  [*Does not hold.* Only slot occupancy comes near such figures.],

  [5], [A request that ends at step 10 is replaced at step 11; static batching waits for step 500.],
  [The ninth request joins at step #n.continuous_joins, against step #n.static_joins.],
  [8 slots, 20 requests.],
  [*Holds.*],

  [6], [Chunks of about 512 prevent stalls and bound activation memory; their TTFT cost is open.],
  [P99 ITL from #n.long_itl_off to #n.long_itl_512 ms. Measured peak activations from #n.activations_off to #n.activations_512 MB. TTFT #sym.times#n.ttft_512_heavy under load.],
  [8B on an H100, 8k prompts; 135M with a 2k prompt for memory.],
  [*Holds*; 512 is the best size only for a strict limit.],

  [7], [Past the KV limit, `max_num_seqs` does nothing; a quantised cache helps; a cap improves turnover.],
  [#sym.times#n.past_limit for four times the slots; #sym.times#n.fp8_cache_gain with FP8; #sym.times#n.capped_gain requests/s with a cap.],
  [8B on an RTX 4090, `heavy_tail`.],
  [*Holds.*],

  [8], [Orca: 36.9 times FasterTransformer's rate at equal latency [1].],
  [None. A ratio at equal latency can be far above the ratios of peak throughput that we report.],
  [Needs a 175B model on 16 A100s, and those two engines.],
  [*Could not be tested.*],

  [9], [vLLM: 96% of KV is live, against 20 to 38%; 1.7 to 2.7 times exact reservation's rate, and 2.7 to 8 times maximum reservation's [2].],
  [#n.live_paged live, against #n.live_reserve and #n.live_reserve_max\; #n.over_reserve and #n.over_reserve_max times the rate.],
  [8B on an A100, a 16,000-token pool. Our reservations are in blocks; theirs, from a buddy allocator, fragment.],
  [*Holds only when* memory is the limit; the gain over exact reservation is smaller.],

  [10], [Sarathi-Serve: median TTFT / P99 ITL from 0.53 / 0.68 s to 0.76 / 0.14 s when mixed steps are chunked; 2.6 times vLLM's capacity, or 3.5 at a 100 ms limit [3].],
  [From #n.sarathi_mixed to #n.sarathi_chunked\; #n.sarathi_gain times the capacity of prefill first.],
  [Mistral-7B on an A100 (their latencies are for Yi-34B); ShareGPT lengths; a 100 ms limit.],
  [*Holds.*],
)
]
