/* A model's launches as CUDA graphs. One is captured when the same sizes and addresses come a
 * second time, and the least recently used gives way. */

#define ES_GRAPH_API(X) \
  X(cuStreamCreate, void **, unsigned) \
  X(cuStreamDestroy_v2, void *) \
  X(cuStreamIsCapturing, void *, int *) \
  X(cuStreamBeginCapture_v2, void *, int) \
  X(cuStreamEndCapture, void *, void **) \
  X(cuGraphInstantiateWithFlags, void **, void *, unsigned long long) \
  X(cuGraphLaunch, void *, void *) \
  X(cuGraphDestroy, void *) \
  X(cuGraphExecDestroy, void *)
#define ES_GRAPH_CALL(name, ...) es_checked(gpu, graphs->name(__VA_ARGS__), #name)

enum { ES_MOST_GRAPHS = 32, ES_STREAM_NON_BLOCKING = 1 };

typedef struct {
  ES_GRAPH_API(ES_DECLARE)
  void *stream;
  uint64_t calls;
  struct { es_call call; void *graph; uint64_t last_call; } kept[ES_MOST_GRAPHS];
} es_graphs;

/* ES_FIND fills the fields of `device`. */
static es_status es_open_graphs(es_device *gpu, es_graphs *device) {
  void *library;
  ES_TRY(es_find_library(&library, ES_LIBRARY_TITLE, (const char *[]){ES_CUDA_LIBRARY, NULL}));
  ES_GRAPH_API(ES_FIND)
  return es_checked(gpu, device->cuStreamCreate(&device->stream, ES_STREAM_NON_BLOCKING),
                    "cuStreamCreate");
}

static void es_close_graphs(es_device *gpu, es_graphs *graphs) {
  if (!graphs->stream || es_enter(gpu)) return;
  gpu->cuCtxSynchronize();
  for (int i = 0; i < ES_MOST_GRAPHS; i++)
    if (graphs->kept[i].graph) graphs->cuGraphExecDestroy(graphs->kept[i].graph);
  graphs->cuStreamDestroy_v2(graphs->stream);
  es_leave(gpu, ES_OK);
}

static es_status es_capture(es_device *gpu, es_graphs *graphs, const es_work *work, void **made) {
  void *graph = NULL;
  ES_TRY(ES_GRAPH_CALL(cuStreamBeginCapture_v2, graphs->stream, ES_STREAM_CAPTURE_MODE_RELAXED));
  es_status status = es_perform(gpu, work, graphs->stream);
  int ended = graphs->cuStreamEndCapture(graphs->stream, &graph);
  if (!status) status = es_checked(gpu, ended, "cuStreamEndCapture");
  if (!status) status = ES_GRAPH_CALL(cuGraphInstantiateWithFlags, made, graph, 0);
  if (graph) graphs->cuGraphDestroy(graph);
  return status;
}

static es_status es_replay(es_device *gpu, es_graphs *graphs, const es_call *call,
                           const es_work *work, void *stream) {
  int capturing = 0, oldest = 0;
  if (!graphs->stream) ES_TRY(es_open_graphs(gpu, graphs));
  ES_TRY(ES_GRAPH_CALL(cuStreamIsCapturing, stream, &capturing));
  if (capturing) return es_perform(gpu, work, stream);  /* into the caller's own graph */
  graphs->calls++;
  for (int i = 0; i < ES_MOST_GRAPHS; i++) {
    if (graphs->kept[i].last_call < graphs->kept[oldest].last_call) oldest = i;
    if (!graphs->kept[i].last_call || memcmp(&graphs->kept[i].call, call, sizeof *call)) continue;
    graphs->kept[i].last_call = graphs->calls;
    if (!graphs->kept[i].graph) ES_TRY(es_capture(gpu, graphs, work, &graphs->kept[i].graph));
    return ES_GRAPH_CALL(cuGraphLaunch, graphs->kept[i].graph, stream);
  }
  if (graphs->kept[oldest].graph) graphs->cuGraphExecDestroy(graphs->kept[oldest].graph);
  graphs->kept[oldest].graph = NULL;
  graphs->kept[oldest].call = *call;
  graphs->kept[oldest].last_call = graphs->calls;
  return es_perform(gpu, work, stream);
}
