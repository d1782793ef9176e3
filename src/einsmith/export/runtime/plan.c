/* Checks the tensors whose layout the caller chooses. */
static es_status es_measure_$number(const es_tensor *tensors, es_sizes *size) {
$measure
  return ES_OK;
}

static es_status es_check_$number(const ${name}_arguments *arguments, const es_tensor *tensors,
                            const es_sizes *size) {
  es_span spans[ES_TENSORS];
  (void)arguments, (void)size;
$check
  return es_check_memory(ES_TENSORS, tensors, spans);
}

static void es_prepare_$number(${name}_arguments *arguments, const es_sizes *size) {
  (void)arguments, (void)size;
$prepare
}

$launches
